"""A value's types are found through references, with work that a client's schema cannot make long."""

import pytest

from dynamo_graphtok.chat.replies.schemas import Schema


@pytest.mark.parametrize(("step", "types"), [("1", {"integer"}), ("2", set()), ("-1", set()), ("x", set())])
def test_a_reference_can_point_into_a_list(step, types):
    root = {"all": [{"type": "null"}, {"type": "integer"}], "properties": {"a": {"$ref": f"#/all/{step}"}}}
    assert Schema(root).member("a").types() == types


def test_only_so_many_alternatives_are_read():
    read = []

    class Noted(dict):
        def get(self, key):
            read.append(key)
            return super().get(key)

    options = [Noted({"$ref": "#/anyOf/0"}) for _ in range(100_000)]
    options[0] = {"enum": [1, None]}
    assert Schema({"anyOf": options}).types() == {"integer", "null"}
    assert read.count("$ref") <= 2000

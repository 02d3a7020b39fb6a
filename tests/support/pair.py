"""Both frontends in front of one worker that records what it gets."""

from prometheus_client.parser import text_string_to_metric_families

from dynamo_graphtok.local.comparison import CHAT, FrontendPair, ask, begin

__all__ = ["ANTHROPIC", "BY_STOCK", "CHAT", "QUIET", "RESPONSES", "Pair", "ask", "begin", "metric"]

RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"
BY_STOCK = {"nvext": {"extra_fields": ["worker_id"]}}  # fields with which only stock can route a request
QUIET = {"DYN_LOG": "warn"}


def metric(port, name, **labels):
    """The sum over the samples that have these labels."""
    families = text_string_to_metric_families(ask(port, "/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Pair(FrontendPair):
    def same(self, body, path=CHAT, headers=(), handover=None, status=200):
        """Our answer, after checking both statuses, what the worker got from each, and which way it went."""
        theirs, expected = self.sent(self.stock, path, body, headers)
        ours, got = self.sent(self.ours, path, body, headers)
        assert (ours.status, theirs.status) == (status, status), (ours.text, theirs.text)
        assert len(got) == (status == 200)
        assert got == expected, {
            k: (v, expected[0].get(k)) for k, v in got[0].items() if v != expected[0].get(k)
        }
        assert ours.handover == handover, ours.handover
        return ours

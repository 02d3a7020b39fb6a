"""Asks a frontend over HTTP, and folds the answer into a form that does not depend on chunking."""

import json
import urllib.error
import urllib.request

_UNSTABLE_KEYS = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "sequence_number"}


def open_request(url, body=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        return urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as refusal:
        return refusal


def events(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def stable(value):
    if isinstance(value, dict):
        return {key: stable(each) for key, each in value.items() if key not in _UNSTABLE_KEYS}
    return [stable(each) for each in value] if isinstance(value, list) else value


def fold_chunks(chunks):
    reply = {"reasoning": "", "content": "", "calls": [], "finish": [], "usage": None}
    for chunk in chunks:
        if "error" in chunk:
            reply["error"] = chunk["error"]["code"]
            continue
        reply["usage"] = chunk.get("usage") or reply["usage"]
        reply.update(chunk.get("nvext", {}))
        for choice in chunk["choices"]:
            delta = choice["delta"]
            reply["reasoning"] += delta.get("reasoning_content") or ""
            reply["content"] += delta.get("content") or ""
            for call in delta.get("tool_calls") or ():
                name, earlier = (call["function"]["name"], "") if "id" in call else reply["calls"].pop()
                assert call["index"] == len(reply["calls"])
                reply["calls"].append((name, earlier + call["function"]["arguments"]))
            reply["finish"] += filter(None, [choice["finish_reason"]])
    return reply


def ask(url, path, body):
    with open_request(url + path, body) as response:
        assert response.headers["x-graphtok-handover"] is None  # that would compare stock with itself
        if response.status != 200:
            return response.status
        if not body.get("stream"):
            return stable(json.load(response))
        return fold_chunks(events(response))

"""One message of a chat completion request: from its JSON to what Dynamo shows a template."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Raw, Struct
from msgspec.json import Decoder

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import AUDIO, IMAGE, VIDEO

from ..base import Message, ReadText
from ..conversion import missing, past_call
from ..documents import InputFile, file_text
from ..raw_json import NULL, QUOTE

_SHORT_MESSAGE = 512  # in bytes. Its strings are cheaper to decode at once and keep than to refer to.
_MEDIA = {"image_url": IMAGE, "video_url": VIDEO, "audio_url": AUDIO, "input_audio": AUDIO}

# The types of the fields that may be long: their values in a short message, and `Raw` in a long one.
_Content = TypeVar("_Content")
_Reasoning = TypeVar("_Reasoning")
_Arguments = TypeVar("_Arguments")


class _Part(Struct, gc=False):
    type: str
    text: Raw = NULL
    refusal: Raw = NULL
    file: InputFile | None = None


class _CalledFunction(Struct, Generic[_Arguments], gc=False):
    name: str
    arguments: _Arguments


class _Call(Struct, Generic[_Arguments], gc=False):
    id: str
    function: _CalledFunction[_Arguments]
    type: Literal["function"] = "function"


class _Message(Struct, Generic[_Content, _Reasoning, _Arguments], gc=False):
    """Like Dynamo, this ignores other fields."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: _Content = None  # type: ignore[assignment]
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call[_Arguments]] | None = None
    reasoning_content: _Reasoning = None  # type: ignore[assignment]
    reasoning: _Reasoning = None  # type: ignore[assignment]
    refusal: str | None = None
    function_call: _CalledFunction[_Arguments] | None = None  # the older form of a call, which has no id

    # These would be lost, so they are refused.
    tools: Any = None
    audio: Any = None


class _FinalMessage(Struct, gc=False):
    """How Moonshot's API, and DeepSeek's and Mistral's, ask that a final message be continued."""

    partial: bool | None = None
    prefix: bool | None = None


_final_message = Decoder(_FinalMessage).decode
_short_message = Decoder(
    _Message[str | list[_Part] | None, str | list[str] | None, str | dict[str, Any]]
).decode
_long_message = Decoder(_Message[Raw, Raw, Raw]).decode
_parts = Decoder(list[_Part] | None).decode
_segments = Decoder(list[Raw] | None).decode
_object = Decoder(dict[str, Any]).decode


def read_message(element: memoryview, text: ReadText, files: list[str]) -> Message:
    """Parse and check one message, and note the files that cannot be read in `files`.

    Its keys are in Dynamo's order, and those that are null are left out.
    """
    decode = _short_message if len(element) < _SHORT_MESSAGE else _long_message
    given: _Message[Any, Any, Any] = decode(element)
    role, content = given.role, given.content
    if given.tools or given.audio:
        field = "tools" if given.tools else "audio"
        raise Refusal(400, f"The field '{field}' of a message cannot be given to the model.")
    if type(content) is Raw:
        content = text(content) if memoryview(content)[0] == QUOTE else _parts(content)
    if type(content) is list:
        content = [_part(part, role, text, files) for part in content]
    if role == "assistant":
        return _assistant_message(given, content, text)
    if role == "function":
        if given.name is None:
            raise missing("name", "a function message")
        return {"role": "tool", "content": content or "", "tool_call_id": given.name}
    if content is None:
        raise missing("content", f"a {role} message")
    if role == "tool":
        if given.tool_call_id is None:
            raise missing("tool_call_id", "a tool message")
        return {"role": role, "content": content, "tool_call_id": given.tool_call_id}
    message = {"role": role, "content": content}
    return message if given.name is None else message | {"name": given.name}


def is_partial(element: Raw) -> bool:
    message = _final_message(element)
    return bool(message.partial or message.prefix)


def _part(part: _Part, role: str, text: ReadText, files: list[str]) -> dict[str, str]:
    if part.type == "text":
        return {"type": "text", "text": text(part.text)}
    if part.type == "refusal":
        return {"type": "text", "text": text(part.refusal)}
    if role in ("user", "tool"):
        if part.type in _MEDIA:
            return _MEDIA[part.type]
        if part.type == "file":
            if part.file is None:
                raise missing("file", "a 'file' part")
            return {"type": "text", "text": file_text(part.file, files)}
    raise Refusal(400, f"A part of type '{part.type}' cannot be read in this {role} message.")


def _assistant_message(given: _Message[Any, Any, Any], content: Any, text: ReadText) -> Message:
    message: Message = {"role": "assistant"} if content is None else {"role": "assistant", "content": content}
    if given.reasoning is not None or given.reasoning_content is not None:
        for reasoning in (given.reasoning, given.reasoning_content):
            if type(reasoning) is Raw:
                reasoning = _reasoning(reasoning, text)
            if reasoning is not None:
                message["reasoning_content"] = reasoning
    if given.refusal is not None:
        message["refusal"] = given.refusal
    if given.name is not None:
        message["name"] = given.name
    if given.tool_calls is not None:
        calls = message["tool_calls"] = []
        for call in given.tool_calls:
            if type(arguments := call.function.arguments) is Raw:
                arguments = _arguments(arguments, text)
            function = {"name": call.function.name, "arguments": arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
    if (old := given.function_call) and not given.tool_calls:
        message["tool_calls"] = [past_call(old.name, old.name, _arguments(old.arguments, text))]
    return message


def _reasoning(raw: Raw, text: ReadText) -> str | list[str] | None:
    if memoryview(raw)[0] == QUOTE:
        return text(raw)
    segments = _segments(raw)
    return None if segments is None else [*map(text, segments)]


def _arguments(given: Any, text: ReadText) -> str | dict[str, Any]:
    """Arguments are a string, which need not be JSON since a model wrote it, or else an object."""
    if type(given) is not Raw:
        return given
    return text(given) if memoryview(given)[0] == QUOTE else _object(given)

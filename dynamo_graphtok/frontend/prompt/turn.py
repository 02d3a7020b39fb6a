"""From a request's body to its prompt's ids, skipping all that an earlier turn has already parsed."""

import functools
import re
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import msgspec

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.rendering import Body, ChatTemplate, Tools
from dynamo_graphtok.chat.rendering.dynamo.sanitizer import Marked
from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.spans import Section, Spans
from dynamo_graphtok.tokenizer.stats import Encoded
from dynamo_graphtok.tokenizer.text import ID_BYTES

from ..apis.base import UNREADABLE, Api, ApiRequest, Message, Toolset, unreadable
from ..apis.checks import check_tools, invalid
from ..apis.documents import leave_out_media
from ..apis.media import fill_media
from ..apis.settings import Settings
from ..compat.guidance import TagMemo
from ..compat.headers import tenant_scope
from ..compat.switches import Switches
from . import excerpt
from .aside import before_parsing, parsed, patiently
from .excerpt import Excerpt
from .history import History, Match, SharedTools
from .oversize import check_start
from .records import PackedOutline, PackedRendering, StoredPlan, StoredTurn
from .transcript import NO_OUTLINE, Outline, Transcript

_SALTS = re.compile(rb'"cache_salt"\s*:\s*"([^"\\]*)"').findall
_SALT_SEARCH_BYTES = 2048
_TAIL_BYTES = 256
SHORTEST_KEPT = 16 << 10  # a shorter body is parsed and encoded in less time than the history takes


@functools.cache
def _list_opening(name: str) -> re.Pattern[bytes]:
    return re.compile(rb'"%b"\s*:\s*\[\s*' % name.encode())


def _salts(request: ApiRequest | Settings) -> tuple[str | None, str | None]:
    return request.nvext.cache_salt if request.nvext else None, request.cache_salt


def _namespace(api: Api, tenants: Sequence[str], salts: Sequence[str | None]) -> Hashable:
    return api.name, *tenant_scope(tenants, salts)


def history_key(history: History, api: Api, tenants: Sequence[str], settings: Settings) -> bytes:
    """Return the key under which a request that is not a conversation searches the history."""
    return history.key(_namespace(api, tenants, _salts(settings)))


class TokenizedPrompt(NamedTuple):
    ids: bytes  # little-endian uint32
    tail: str = ""  # the prompt's last characters
    encoded: Encoded | None = None  # unless the client gave the ids
    render_seconds: float = 0
    marked: Marked = Marked.OFF  # the messages whose control tokens became text

    @property
    def tokens(self) -> int:
        return len(self.ids) // ID_BYTES


class RenderOptions(NamedTuple):
    arguments: dict[str, Any]  # for the template
    only_tools: frozenset[str] | None = None  # the names of those to offer, if not all
    add_generation_prompt: bool = True
    response_format: dict[str, Any] | None = None
    tool_choice: Any = None
    continue_final_message: bool = False
    reads_media: bool = True  # as in `Turn.read_messages`

    def offered(self, functions: list[dict[str, Any]], rendered: Tools | None = None) -> Any:
        """Return the tools for the template. `rendered` stands for all of `functions`."""
        if self.only_tools is None:
            return (rendered or functions) if functions else None
        return [tool for tool in functions if tool["function"]["name"] in self.only_tools] or None


def plain_prompt(
    api: Api, switches: Switches, template: ChatTemplate, options: RenderOptions, body: bytes
) -> bytes:
    """Make the prompt from a whole parse and a full render, with no history and no plan.

    The shadow verifier runs this in its own process, and compares the result with what the plan gave.
    """
    request = api.decode(body)
    tools, elements = request.read_tools(), [memoryview(element) for element in request.elements]
    groups = request.groups(elements, msgspec.json.Decoder(str).decode, tools, switches, opening=True)
    messages = [message for _, group in groups for message in group]
    if not options.reads_media:
        leave_out_media(messages, [])
    functions = (request.add_tools(tools) if request.added_tools else tools).functions
    return template.render(
        messages,
        options.offered(functions),
        options.arguments,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
        response_format=options.response_format,
        tool_choice=options.tool_choice,
    ).prompt


class Turn:
    """One request's conversation. Building it parses the body's top level, less the messages that are known.

    Args:
        tenants: The values of the request's `x-tenant-id` headers.

    Raises:
        Refusal, or one of `UNREADABLE`: The body is not valid.
    """

    _earlier: StoredTurn | None
    _known: int  # the groups of elements that are taken from `_earlier`
    _excerpt: Excerpt

    def __init__(
        self, api: Api, body: bytes, tenants: Sequence[str], history: History, switches: Switches
    ) -> None:
        self._api, self._body, self._tenants = api, body, tenants
        self._history, self._switches = history, switches
        self._may_guess = True
        self._read_top_level()

    @property
    def request(self) -> ApiRequest:
        return self._excerpt.request

    @property
    def elements_json(self) -> memoryview:
        """The list's elements, as they stand in the body. `read_messages` must have found at least one."""
        return memoryview(self._body)[self._excerpt.origin :][: self.messages.outline.ends[-1]]

    def _read_top_level(self) -> None:
        api, body = self._api, self._body
        opening = _list_opening(api.list_name).search(body)
        origin = opening.end() if opening else len(body)
        # The salts are known only after the parse, so first look for them where clients put them.
        ends = body[: min(origin, _SALT_SEARCH_BYTES)] + body[-_SALT_SEARCH_BYTES:]
        guess = _namespace(api, self._tenants, [salt.decode() for salt in _SALTS(ends)])
        self._resume(guess, origin)
        found = _namespace(api, self._tenants, _salts(self.request)), self._excerpt.origin
        if found != (guess, origin):
            self._resume(*found)

    def _resume(self, namespace: Hashable, origin: int) -> None:
        """Search the history, and decode the body without the elements that it has."""
        self._key, self._match = self._history.key(namespace), Match()
        if len(self._body) >= SHORTEST_KEPT:
            self._match = self._history.find(self._key, memoryview(self._body)[origin:])
        self._decode(origin, self._match.earlier)

    def _decode(self, origin: int, earlier: StoredTurn | None) -> None:
        outline = earlier.outline.unpacked() if earlier and earlier.outline else NO_OUTLINE
        known = max(outline.groups_before(self._match.length) - self._api.lookback, 0)
        position = outline.group_start(known) if known else 0
        view = memoryview(self._body)
        before_parsing(view[:origin], view[origin + position :])
        for may_guess in (True, False) if self._may_guess else (False,):
            if found := excerpt.after(self._api, self._body, origin, position, may_guess=may_guess):
                self._excerpt, self._earlier, self._known = found, earlier if known else None, known
                self._earlier_outline = outline
                return
        if position:
            before_parsing(view)
        self._excerpt, self._earlier, self._known = excerpt.whole(self._api, self._body, origin), None, 0
        self._earlier_outline = NO_OUTLINE

    def read_messages(self, reads_media: bool = True) -> None:
        """Parse and check the tools and the messages that are new. This sets `messages` and `toolset`.

        Without `reads_media`, images, audio and video become notes.
        """
        self._reads_media = reads_media
        try:
            self._read_messages()
        except UNREADABLE as error:
            if not self._excerpt.is_guess:
                raise unreadable(error, self._place()) from None
            self._may_guess = False
            self._read_top_level()
            self.read_messages(reads_media)

    def _place(self) -> str:
        """Name what was being read. An API that looks ahead may have been further on in its list."""
        if self._outline is None:
            return "tools"
        return self._api.list_name + ("" if self._api.lookback else f"[{self._outline.first_elements[-1]}]")

    def _read_messages(self) -> None:
        history, request, origin = self._history, self.request, self._excerpt.origin
        self._outline: Outline | None = None
        digest = history.digest(self._key, memoryview(request.raw_tools))
        tools = self._shared_tools(digest, request.read_tools)
        prelude = request.prelude(tools.toolset, self._switches)
        self._owner = history.digest(self._key, ascii((request.model, _salts(request))).encode() + prelude)
        if self._earlier and self._earlier.owner != self._owner:
            self._decode(origin, None)
            return self._read_messages()
        self._text = Body(self._body, origin)
        convert = functools.partial(
            request.groups, text=self._text.text, tools=tools.toolset, switches=self._switches
        )
        self._outline = outline = self._earlier_outline.cut(self._known)
        self.messages = Transcript(
            self._excerpt, memoryview(self._body)[origin:], convert, outline, self._reads_media
        )
        if not self.messages:
            raise invalid(self._api.list_name, "holds no message for the model")
        self._outline = None
        self._tools = [tools]
        if added := request.added_tools:
            digest = history.digest(self._key, b"\0".join([digest, *added]))
            self._tools.append(self._shared_tools(digest, lambda: request.add_tools(tools.toolset)))
        self.toolset, self.tag_memo = self._tools[-1].toolset, self._tools[-1].tag

    def _shared_tools(self, digest: bytes, read: Callable[[], Toolset]) -> SharedTools:
        if (tools := self._history.find_tools(digest)) is None:
            toolset = read()
            check_tools(toolset.functions)
            tools = SharedTools(digest, toolset, Tools(toolset.functions, digest=digest), TagMemo())
        return tools

    def final_text(self) -> str:
        """Return the text of the last message."""
        content = self._text.resolve(self.messages[-1].get("content") or "")
        return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)

    def whole_messages(self) -> list[Message]:
        """Return all messages with their texts and media. This reads the whole conversation."""
        messages = self._text.resolve(self.messages[:])
        if self.messages.has_media:
            fill_media(self.messages.elements(), messages)
        return messages

    async def tokenize(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        options: RenderOptions,
        limit: int | None = None,
        checksum: str = "",
    ) -> TokenizedPrompt:
        """Render and tokenize the prompt, and keep what the next turn can reuse.

        A prompt that has far more tokens than `limit` raises `ContextOverflow`. `checksum` tells the
        tokenizer from the others that use the history.
        """
        messages, earlier, tools = self.messages, self._earlier, self._tools
        start, history, texts = time.perf_counter(), self._history, tools[-1].rendered.texts
        plan = StoredPlan.of(earlier, texts)
        resumed = earlier.rendering.unpacked(plan.sections, texts) if earlier and earlier.rendering else None
        render = functools.partial(
            template.render,
            messages,
            options.offered(self.toolset.functions, tools[-1].rendered),
            options.arguments,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            response_format=options.response_format,
            tool_choice=options.tool_choice,
            body=self._text,
            earlier=resumed,
            shared=messages.shared,
        )
        rendering = await patiently(render)
        seconds, spans = time.perf_counter() - start, rendering.spans(self._text)
        plainly = functools.partial(plain_prompt, self._api, self._switches, template, options)
        if not (is_trusted := tokenizer.trusts_spans):  # the shadow verifier has found a plan that was wrong
            spans, earlier = Spans(b"", [Section.of(await parsed(plainly, self._body))], marked=True), None
        memo = history.memo(self._match, plan.sections, checksum, tokenizer.cuts) if earlier else None
        try:
            await check_start(spans, tokenizer, limit)
            ids, encoded, memo = await tokenizer.encode_spans_async(
                spans,
                earlier=memo,
                known=self._match.length if earlier else 0,
                recompute=None if template.reads_clock else plainly,
            )
            tail = spans.tail(_TAIL_BYTES).decode(errors="ignore")
        except InputError as error:
            raise Refusal(400, str(error)) from None
        await patiently(lambda: [each.rendered.nbytes for each in tools])  # it walks them, the first time
        history.keep_tools(tools)
        if is_trusted and self._match.marks and (outline := messages.outline).ends:
            sections = plan.next(rendering.sections, texts.copy())
            packed = PackedOutline.of(outline), PackedRendering.of(rendering)
            turn = StoredTurn(sections, outline.ends[-1], self._owner, *packed)
            history.add(self._match, turn, memo, checksum)
        return TokenizedPrompt(ids, tail, encoded, seconds, rendering.marked)

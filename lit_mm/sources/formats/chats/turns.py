"""A dataset's turns and their typed parts as `Message`s."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Message, ToolCall, Video
from lit_mm.sources import storage
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.formats.chats.flags import accept_untrained, is_trained
from lit_mm.sources.formats.chats.media import Listed, Media, Slot, image_in, video_in
from lit_mm.sources.formats.chats.tools import json_text, read_call, read_calls
from lit_mm.sources.images import is_image_or_pdf
from lit_mm.sources.parsing import columnar
from lit_mm.sources.parsing.records import Record, as_list, as_text, as_texts
from lit_mm.sources.parsing.tables import fold

LITERAL = "<\ufdd6"
"""Stands for the `<` of `<image>` or `<video>` inside a typed text part, where that is text and not a marker."""

SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "chatgpt", "bot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
ROLES = {
    **SPEAKERS,
    **dict.fromkeys(("function_call", "tool_call", "tool_calls"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "tool_response", "function_response", "ipython"), "tool"),
}
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image", "image_path", "image_base64", "image_pil"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("reasoning", "thinking", "think"), "reasoning"),
    "redacted_thinking": "redacted",
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "tool_response", "function_response", "function_call_output"), "reply"),
}
_CONTENT = "value", "content", "text", "parts"
_REASONING = "reasoning_content", "reasoning", "thinking", "thought"
_CALLS = "tool_calls", "function_call", "function_calls"
_EXTRAS = frozenset(map(fold, (*_REASONING, *_CALLS, "image", "images", "audio", "audios")))
_WRAPPED_CALL = "tool_call", "function_call", "tool_use", "value", "content", "text"
_EXCHANGES = ("user", "assistant"), ("human", "assistant"), ("human", "gpt"), ("input", "output")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_IMAGE_TAG = re.compile(r"<image>|<img>([^<>]+)</img>")


@dataclass(frozen=True, slots=True)
class Said:
    """A message, with what fills its markers."""

    message: Message
    slots: tuple[Slot, ...] = ()
    videos: tuple[Video, ...] = ()


@dataclass
class _Draft:
    """A message while its parts are read."""

    role: str
    pieces: list[str] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    videos: list[Video] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    replies: list[Said] = field(default_factory=list)
    """Anthropic and Gemini put a tool's replies inside a user's turn."""
    parts_trained: set[bool] = field(default_factory=set)

    def said(self, **more: Any) -> Said:
        if (self.calls or self.thoughts) and self.role != "assistant":
            raise DataError(f"a {self.role} turn holds tool calls or reasoning, which only an answer can.")
        reasoning = "\n".join(dict.fromkeys(self.thoughts))
        message = Message(self.role, "".join(self.pieces), reasoning=reasoning, calls=tuple(self.calls), **more)
        return Said(message, tuple(self.slots), tuple(self.videos))


class TurnReader:
    """Reads the turns of one record."""

    def __init__(self, media: Media) -> None:
        self.media = media
        self.padded = storage.suffix(media.file) in columnar.SUFFIXES

    def turns(self, items: Iterable[Any]) -> list[Said]:
        """Calls and reasoning that are written as turns of their own join the answer that they belong to."""
        turns: list[Said] = []
        for number, values in enumerate(items, 1):
            for said in self._turn(number, Record(values)):
                if turns and _continues(turns[-1].message, said.message):
                    said = _merged(number, turns.pop(), said)
                turns.append(said)
        return turns

    def spoken(self, role: str, content: Any) -> list[Said]:
        """A turn of which the record gives only the content."""
        return self.turns([{"role": role, "content": content}])

    def _turn(self, number: int, turn: Record) -> list[Said]:
        name = as_text(turn.get("from", "role"), "role").strip().lower()
        if not name and (unnamed := self._without_role(turn)):
            return unnamed
        if not name and turn.has("parts"):  # Gemini's default.
            name = "user"
        if name not in ROLES:
            raise DataError(f"turn {number} has the role {name!r}. Use one of: {', '.join(ROLES)}.")
        role = ROLES[name]
        draft = _Draft("assistant" if role == "call" else role)
        content = turn.field_for(*_CONTENT)
        if role == "call" and content is not None and not _holds_parts(turn.look(content)):
            self._add_calls(draft, turn, content)
        else:
            self._add_content(draft, turn.get(*_CONTENT))
        if turn.has_any(_EXTRAS):
            self._add_extras(draft, turn)
        if role == "call" and not draft.calls:
            raise DataError(f"turn {number} has the role {name!r}, and holds no call.")
        if not (content or draft.calls or draft.thoughts or any(map(turn.has, _CONTENT))):
            raise DataError(f"turn {number} has neither `value` nor `content`.")
        if draft.replies and not (draft.pieces or draft.calls or draft.thoughts):
            return draft.replies
        if draft.replies and draft.role == "assistant":
            raise DataError(f"turn {number} holds both an answer and a tool's reply. Give the reply a turn of its own.")
        return [*draft.replies, self._finished(number, draft, turn)]

    def _without_role(self, turn: Record) -> list[Said]:
        """A question with its answer, as in The Cauldron, or an item of OpenAI's Responses API."""
        for asking, answering in _EXCHANGES:
            if turn.has(asking) and turn.has(answering):
                opening = self.spoken("system", text) if (text := turn.get("system")) else []
                return opening + self.spoken("user", turn.get(asking)) + self.spoken("assistant", turn.get(answering))
        if _KINDS.get(str(turn.look("type"))) in ("call", "reply", "reasoning"):
            return self.spoken("assistant", [turn.values])
        return []

    def _finished(self, number: int, draft: _Draft, turn: Record) -> Said:
        more: dict[str, Any] = {"boxes": index_lists(turn, "boxes_seq"), "points": index_lists(turn, "points_seq")}
        if draft.role != "assistant":
            accept_untrained(turn)
            return draft.said(**more, **(_addressed(turn) if draft.role == "tool" else {}))
        trained = is_trained(turn)
        if trained and len(draft.parts_trained) > 1:
            raise DataError(f"turn {number} trains on only some of its parts. Give all of them the same flag.")
        return draft.said(**more, loss=trained and False not in draft.parts_trained)

    def _add_calls(self, draft: _Draft, turn: Record, content: str) -> None:
        """LLaMA-Factory lets a thought stand before the JSON, and tags around it."""
        text = turn.look(content)
        if isinstance(text, str) and (thought := _THOUGHT.match(text)):
            draft.pieces.append(thought[0])
            text = text[thought.end() :]
        if isinstance(text, str) and text.lstrip().startswith("<tool_call>"):
            pieces = [piece for piece in re.split("</?tool_call>", text) if piece.strip()]
            text = pieces[0] if len(pieces) == 1 else pieces
        turn.values[content] = text
        draft.calls += read_calls(turn, content, self.padded)

    def _add_extras(self, draft: _Draft, turn: Record) -> None:
        refuse_audio(turn)
        for name in _CALLS:
            draft.calls += [call for call in read_calls(turn, name, self.padded) if call not in draft.calls]
        for name in _REASONING:
            if not isinstance(turn.look(name), bool):
                draft.thoughts += _thoughts(turn.get(name))
        own = [self.media.image(name) for name in as_texts(turn.get("image"))]  # As Ollama writes them.
        for place, slot in enumerate(draft.slots):
            if own and isinstance(slot, Listed):
                draft.slots[place] = own.pop(0)
        draft.slots[:0] = own
        draft.pieces[:0] = ["<image>"] * len(own)

    def _add_content(self, draft: _Draft, content: Any) -> None:
        if draft.role == "tool" and isinstance(content, dict | list) and not _holds_parts(content):
            content = json_text(use_whole(content), self.padded)
        for part in as_list(content):
            if isinstance(part, dict):
                self._add_part(draft, Record(part))
            else:
                self._add_marked_text(draft, as_text(part, "turn"))

    def _add_marked_text(self, draft: _Draft, text: str) -> None:
        def marker(tag: re.Match[str]) -> str:
            name = (tag[1] or "").strip()
            if tag[1] is None:
                draft.slots.append(Listed())
            elif draft.role != "assistant" and (is_image_or_pdf(name) or name.startswith(("data:", "http:", "https:"))):
                draft.slots.append(self.media.image(name))
            else:  # Transcripts of documents describe their figures in such tags.
                return tag[0]
            return "<image>"

        draft.pieces.append(_IMAGE_TAG.sub(marker, text))

    def _add_part(self, draft: _Draft, part: Record) -> None:
        written = as_text(part.get("type"), "type").lower() or _type_by_fields(part)
        kind = _KINDS.get(written)
        if draft.role == "assistant" and kind != "reply":
            draft.parts_trained.add(is_trained(part))
        if kind == "text" and part.look("thought") is not None and part.get("thought") is True:
            draft.thoughts.append(_text_of(part))
        elif kind == "text":
            draft.pieces.append(as_literal(_text_of(part)))
        elif kind == "image":
            draft.pieces.append("<image>")
            draft.slots.append(self._slot(part))
        elif kind == "video":
            draft.pieces.append("<video>")
            draft.videos += [self.media.video(part, part.values)] if video_in(part) else []
        elif kind == "reasoning":
            names = (*_REASONING, "think", *_CONTENT, "summary")
            if not any(map(part.has, names)):
                raise DataError(f"a part of type {written!r} has no text under `text`, `value` or `thinking`.")
            draft.thoughts += _thoughts(part.get(*names))
        elif kind == "redacted":
            part.get("data")
            self.media.source.leave_out("reasoning that is encrypted is left out")
        elif kind == "call":
            wrapper = None if part.look("name", "function") else part.field_for(*_WRAPPED_CALL)
            draft.calls += read_calls(part, wrapper, self.padded) if wrapper else [read_call(part, self.padded)]
        elif kind == "reply":
            draft.replies.append(self._reply(part))
        elif kind == "audio":
            raise DataError(f"a turn holds a part of type {written!r}; audio cannot be read.")
        else:
            raise DataError(
                f"a turn holds a part of type {written!r}; only text, images, videos, reasoning and tools can be read."
            )

    def _slot(self, part: Record) -> Slot:
        if (name := image_in(part)) is not None:
            return self.media.image(name)
        index = part.look("index")
        return Listed(part.get("index") if type(index) is int and index >= 0 else None, is_part=True)

    def _reply(self, part: Record) -> Said:
        inner = part.get("function_response", "tool_result", "tool_response")
        reply = Record(inner) if isinstance(inner, dict) else part
        names = (*_CONTENT, "output", "response", "result")
        if not any(map(reply.has, (*names, "tool_use_id"))):  # Anthropic's replies may be empty.
            raise DataError("a tool's reply has nothing under `content`, `value`, `output` or `response`.")
        draft = _Draft("tool")
        self._add_content(draft, reply.get(*names))
        return draft.said(**_addressed(reply))


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and str(Record(value).look("from", "role")).strip().lower() in ROLES


def is_turn_or_exchange(value: Any) -> bool:
    """An exchange is a question with its answer, as in The Cauldron."""
    if not isinstance(value, dict):
        return False
    return is_turn(value) or any(any(map(Record(value).has, exchange)) for exchange in _EXCHANGES)


def refuse_audio(record: Record) -> None:
    for name in ("audio", "audios"):
        if record.look(name):
            raise record.refusal(name, "holds audio, which cannot be read", "train without it")


def _addressed(reply: Record) -> dict[str, str]:
    return {
        "call_id": as_text(reply.get("tool_call_id", "tool_use_id", "call_id", "id"), "call's id"),
        "tool_name": as_text(reply.get("name", "tool_name"), "tool's name"),
    }


def _holds_parts(content: Any) -> bool:
    """As against JSON of a tool's own."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        filled = [fold(key) for key, value in item.items() if value is not None]
        return str(dict.get(item, "type")) in _KINDS or filled in (["text"], ["functionresponse"], ["functioncall"])

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _type_by_fields(part: Record) -> str:
    """Gemini's and Bedrock's parts have no `type`."""
    if part.look("text") is not None:
        return "text"
    for name in ("function_call", "tool_use", "function_response", "tool_result", "audio", "video"):
        if part.look(name) is not None:
            return name
    if part.look("video_metadata") is not None:
        return "video"
    if isinstance(data := part.look("inline_data", "file_data"), dict):
        media_type = str(Record(data).look("mime_type") or "image")
        return media_type if media_type.startswith(("text", "application")) else media_type.partition("/")[0]
    if any(map(part.has, ("image", "image_url", "url"))):
        return "image"
    if not part.has("text"):
        raise DataError(f"a part has no `type`, `text` or `image`. Its fields are: {', '.join(map(str, part.values))}.")
    return "text"


def _text_of(part: Record) -> str:
    names = "text", "value", "content", "refusal"
    if (text := part.get(*names)) is None and "" not in (dict.get(part.values, name) for name in names):
        raise DataError(f"a text part has no text under `text` or `value`. Its fields are: {', '.join(part.values)}.")
    return as_text(text, "text")


def _thoughts(value: Any) -> list[str]:
    texts = []
    for item in as_list(value):
        if isinstance(item, dict):
            part = Record(item)
            part.get("type")
            item = _text_of(part)
        texts.append(as_text(item, "reasoning"))
    return [text for text in texts if text.strip()]


def _continues(first: Message, second: Message) -> bool:
    if not first.role == second.role == "assistant":
        return False
    only_reasoning = bool(first.reasoning) and not (first.text or first.calls)
    return only_reasoning or (bool(second.calls) and not (second.text or second.reasoning))


def _merged(number: int, first: Said, second: Said) -> Said:
    one, other = first.message, second.message
    if one.loss != other.loss:
        raise DataError(f"turn {number} continues the answer before it, and only one is trained on. Flag both alike.")
    reasoning = "\n".join(filter(None, (one.reasoning, other.reasoning)))
    message = replace(one if one.text else other, reasoning=reasoning, calls=one.calls + other.calls)
    return Said(message, first.slots + second.slots, first.videos + second.videos)


def as_literal(text: str) -> str:
    return re.sub("<(?=image>|video>)", LITERAL, text)


def index_lists(turn: Record, name: str) -> tuple[tuple[int, ...], ...]:
    groups = [as_list(group) for group in as_list(turn.get(name))]
    if not all(re.fullmatch(r"\d{1,9}", str(index)) for group in groups for index in group):
        raise DataError(f"{name} must hold lists of indexes.")
    return tuple(tuple(int(index) for index in group) for group in groups)

"""Token ids and the loss mask of a conversation, from one rendering and one tokenisation of its whole text.

A chat with calls, replies or reasoning takes a second rendering, which `spans` describes.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lit_mm.conversation import THINK_TAG
from lit_mm.errors import BadSample, EmptyAnswer
from lit_mm.samples import Message, ToolCall, chat_features
from lit_mm.text.spans import REWRITTEN, Endings, SpanFinder, is_plain, thinks
from lit_mm.text.templates import ChatTemplate, Content, Said, Slot, texts_in
from lit_mm.text.vocabulary import Vocabulary

# Marks that ride through the template with the answers, and come out before tokenising.
_OPEN, _CLOSE, _PAUSE, _RESUME = "\ufdd2", "\ufdd3", "\ufdd4", "\ufdd5"
_MARK = re.compile(f"([{_OPEN}-{_RESUME}])")
_SPACES_BEFORE_ANSWER = re.compile(f"(?<! )( +){_OPEN}({_PAUSE}?)")
EMPTY_ANSWER = "an answer is empty."


class Text(NamedTuple):
    text: str
    control: bool = False
    """Written by us, so that control tokens in it are meant."""
    loss: bool = True
    """Whether it is supervised when it is part of an answer. The end token follows the answer's last piece."""


class ImageText(NamedTuple):
    """What stands for one image or clip: a text with image or video tokens, and how often each is repeated."""

    text: str
    """The text that goes into the prompt."""
    repeats: tuple[int, ...]
    """For each image or video token in `text`, how many times it is written."""
    video: bool = False


Piece = Text | ImageText


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int64]
    supervised: NDArray[np.bool_]
    answer_start: int
    """Index of the first token of the last answer; all before it is the prompt for generation."""
    left_out: bool = False
    """Whether the template dropped reasoning or words of an assistant's turn."""


class TextEncoder:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        image_id: int,
        video_id: int | None = None,
        wrapped_video: str | None = None,
        as_prompted: bool = True,
    ) -> None:
        """`wrapped_video` is the video token with the text around it that a clip's own text replaces too.

        With `as_prompted`, the last answer follows the template's generation prompt, and not its form of a past turn.
        """
        self._openings = template.openings if as_prompted else ("", "")
        self.template, self.vocabulary, self.image_id = template, vocabulary.for_template(template.source), image_id
        self._video_id, self._wrapped_video = image_id if video_id is None else video_id, wrapped_video
        self.endings = Endings(template, vocabulary)
        self.end_text = self.endings.last
        self._ending = re.compile(rf"{_CLOSE}(\s*(?:{re.escape(self.end_text)}|{re.escape(self.endings.earlier)}))?")
        self._find_spans = SpanFinder(template, self.endings)

    def __call__(
        self,
        turns: Sequence[Said[Piece]],
        supervise: str = "all",
        tools: Sequence[str] = (),
        all_reasoning: bool = False,
    ) -> Tokens:
        """`all_reasoning` keeps that of each answer with a loss, where the template drops it after a later question."""
        said = [self._said(turn, supervise == "all" or n == len(turns)) for n, turn in enumerate(turns, 1)]
        if tools or not all(map(is_plain, said)):
            text, left_out = self._marked_after_rendering(said, list(map(self._escaped_json, tools)), all_reasoning)
        else:
            text, left_out = self._marked_before_rendering(said), False
        if not thinks(said[-1]):
            prompt, mark, answer = text.rpartition(_OPEN)
            text = self.opened(prompt) + mark + answer
        text, images = self._with_media(text, [p for turn in turns for p in turn.content if isinstance(p, ImageText)])
        # The space after "Assistant:" is the answer's, also where it is a token of its own, as before a digit.
        # Left in the prompt, it would tell the model how the answer starts.
        text, aliased = self.vocabulary.resolve(_SPACES_BEFORE_ANSWER.sub(rf"{_OPEN}\2\1", text))
        text, spans, last_answer = _unmarked(text)
        tokens = self._tokens(text, aliased, spans, last_answer, [count for image in images for count in image.repeats])
        return replace(tokens, left_out=True) if left_out else tokens

    def opened(self, before_answer: str) -> str:
        """The text before an answer without reasoning, ending as the template's generation prompt does."""
        (written, prompted), text = self._openings, before_answer.rstrip(" ")
        if not text.endswith(written):
            return before_answer
        return text.removesuffix(written) + prompted + before_answer[len(text) :]

    def _with_media(self, text: str, media: Sequence[ImageText]) -> tuple[str, list[ImageText]]:
        """The text with its markers replaced, and the media in their new order: a template may put images first."""
        image, video = self.template.image_token, self.template.video_token or ""
        waiting: dict[str, list[ImageText]] = {image: []}
        for item in media:
            waiting.setdefault(video if item.video and self.template.places_videos else image, []).append(item)
        if video in waiting and self._wrapped_video:
            text = text.replace(self._wrapped_video, video)
        if any(text.count(marker) != len(items) for marker, items in waiting.items()):
            raise BadSample(REWRITTEN)
        first, *rest = re.split(f"({'|'.join(map(re.escape, waiting))})", text)
        placed = [waiting[marker].pop(0) for marker in rest[0::2]]
        return first + "".join(item.text + after for item, after in zip(placed, rest[1::2], strict=True)), placed

    def _marked_before_rendering(self, turns: Sequence[Said[Content]]) -> str:
        text = self.template.render(
            [Said(turn.role, [_enclosed(turn)]) if turn.role == "assistant" else turn for turn in turns]
        )
        answers = sum(turn.role == "assistant" for turn in turns)
        if text.count(_OPEN) != answers or text.count(_CLOSE) != answers:
            raise BadSample(REWRITTEN)
        return self._ending.sub(lambda found: (found[1] or self.end_text) + _CLOSE, text)

    def _marked_after_rendering(
        self, turns: Sequence[Said[Content]], tools: Sequence[str], all_reasoning: bool
    ) -> tuple[str, bool]:
        messages = [
            Message(turn.role, "".join(texts_in(turn.content)), reasoning=turn.reasoning, calls=tuple(turn.calls))
            for turn in turns
        ]
        self.template.require({*chat_features(messages), *(["tools"] if tools else [])})
        located = self._find_spans(turns, tools, all_reasoning)
        text, pieces, at = located.text, [], 0
        for span in located.spans:
            own = text[span.start : span.end] + self.end_text * span.unended
            pieces += [text[at : span.start], _OPEN, _PAUSE * (not turns[span.turn].loss), own, _CLOSE]
            at = span.end
        return "".join(pieces) + text[at:], located.left_out

    def _tokens(
        self, text: str, aliased: bool, spans: list[tuple[int, int]], last_answer: int, repeats: list[int]
    ) -> Tokens:
        numbers, offsets = self.vocabulary.encode(text, aliased)
        if self.vocabulary.bos_id is not None and numbers[:1] != [self.vocabulary.bos_id]:
            numbers, offsets = [self.vocabulary.bos_id, *numbers], [(0, 0), *offsets]
        ids = np.array(numbers, np.int64)
        starts, ends = _columns(offsets)
        # Spans are in order, so only the first that ends after a token's start can overlap it. One more ends the list.
        span_starts, span_ends = _columns([*spans, (len(text) + 1, len(text) + 1)])
        supervised = span_starts[span_ends.searchsorted(starts, "right")] < ends
        counts = np.ones(len(ids), np.int64)
        counts[(ids == self.image_id) | (ids == self._video_id)] = repeats
        supervised[0] = False  # Nothing comes before it to predict it from.
        return Tokens(ids.repeat(counts), supervised.repeat(counts), int(counts[ends <= last_answer].sum()))

    def _said(self, turn: Said[Piece], supervised: bool) -> Said[Content]:
        """The turn as the template gets it, with all that a user wrote escaped."""
        loss = turn.loss and supervised
        if turn.role == "assistant":
            content = self._answer(turn, loss)
        else:
            # A system turn may tell the model which tags to write, so there the template's markup is meant.
            content = self._question(turn.content, self.vocabulary.escape if turn.role == "system" else self._escaped)
        if not (turn.reasoning or turn.calls or turn.role == "tool"):
            return Said(turn.role, content, loss)
        calls = [
            ToolCall(self._escaped(call.name), self._escaped_json(call.arguments), self._escaped(call.id))
            for call in turn.calls
        ]
        reasoning = self._escaped(turn.reasoning) if turn.reasoning.strip() else ""
        call_id, tool_name = self._escaped(turn.call_id), self._escaped(turn.tool_name)
        return Said(turn.role, content, loss, reasoning, calls, call_id, tool_name)

    def _escaped(self, text: str) -> str:
        return self.vocabulary.escape(text, markup=True)

    def _escaped_json(self, text: str) -> str:
        r"""JSON can hide a control token, as in `\u003cs>`. Text that holds none keeps its spelling."""
        escaped = with_strings(text, self._escaped)
        return self._escaped(text) if escaped == text else escaped

    def _escaped_answer(self, text: str) -> str:
        parts = THINK_TAG.split(text)
        return "".join(part if number % 2 else self.vocabulary.escape(part) for number, part in enumerate(parts))

    def _question(self, pieces: Sequence[Piece], escape: Callable[[str], str]) -> list[Content]:
        content: list[Content] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, Text)):
            group = list(run)
            if is_text:
                content.append(_spelt([piece for piece in group if isinstance(piece, Text)], escape))
            content += [Slot.VIDEO if piece.video else None for piece in group if isinstance(piece, ImageText)]
        return content

    def _answer(self, turn: Said[Piece], supervised: bool) -> list[Content]:
        texts = [piece for piece in turn.content if isinstance(piece, Text)]
        if not (turn.calls or any(piece.text.strip() for piece in texts)):
            raise EmptyAnswer(EMPTY_ANSWER)
        text, counting = "", True
        for loss, run in groupby(texts, lambda piece: piece.loss or not supervised):
            text += ("" if loss == counting else _RESUME if loss else _PAUSE) + _spelt(list(run), self._escaped_answer)
            counting = loss
        return [text]


def _columns(pairs: Sequence[tuple[int, int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    flat = np.fromiter(chain.from_iterable(pairs), np.int64, 2 * len(pairs))
    return flat[0::2], flat[1::2]


def with_strings(text: str, change: Callable[[str], str]) -> str:
    """JSON text with each string and key changed. If that changes none, or it is no JSON, the text as it is."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {change(key): changed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) else value

    try:
        before = json.loads(text)
    except ValueError:
        return text
    after = changed(before)
    return text if after == before else json.dumps(after, ensure_ascii=False)


def _spelt(pieces: Sequence[Text], escape: Callable[[str], str]) -> str:
    """Neighbouring user texts are escaped as one, as a control token could be spelt across them."""
    runs = groupby(pieces, lambda piece: piece.control)
    joined = ((control, "".join(piece.text for piece in run)) for control, run in runs)
    return "".join(text if control else escape(text) for control, text in joined)


def _enclosed(turn: Said[Content]) -> str:
    """An answer between its marks. Outer white space stays outside them, where a template that trims can reach it."""
    answer = texts_in(turn.content)[0]
    paused = answer.startswith(_PAUSE) or not turn.loss
    answer = answer.removeprefix(_PAUSE)
    core = answer.strip()
    before, _, after = answer.partition(core)
    return f"{before}{_OPEN}{_PAUSE * paused}{core}{_CLOSE}{after}"


def _unmarked(text: str) -> tuple[str, list[tuple[int, int]], int]:
    """The text without marks, its supervised spans, and where its last answer starts."""
    first, *rest = _MARK.split(text)
    pieces, spans, at, last_answer = [first], [], len(first), 0
    for mark, piece in zip(rest[0::2], rest[1::2], strict=True):
        if mark == _OPEN:
            last_answer = at
        if mark in (_OPEN, _RESUME) and piece:
            spans.append((at, at + len(piece)))
        pieces.append(piece)
        at += len(piece)
    return "".join(pieces), spans, last_answer

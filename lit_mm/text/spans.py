"""Where a template writes each assistant turn, also if it has calls or reasoning, or the template rewrites it.

The chat is rendered twice: as it is, and with numbered marks around each text. Without its marks the second text must
equal the first, so the marks cannot have changed what the template does. They then say where each turn's texts are.
What the template writes around those, such as `<tool_call>`, is the assistant's from the end of the turn's header up to
its end token. Headers and end tokens are learnt from small example chats.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from lit_mm.conversation import THINK_TAG
from lit_mm.errors import BadSample, ConfigError
from lit_mm.text.templates import (
    ANSWER,
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALLING,
    QUESTION,
    REASONING,
    REPLY,
    ChatTemplate,
    Content,
    Said,
    texts_in,
)
from lit_mm.text.vocabulary import Vocabulary

REWRITTEN = "the chat template rewrites or drops a part of the conversation."
_NUMBERED = re.compile("\ufdd2(\\d+)\ufdd3")
_ESCAPED_MARK = re.compile(r"\\u(fdd[0-5])")
_ATOM = re.compile(r"<[^<>\s]*>|\[[^][\s]*]|\w+|.", re.DOTALL)
_CLOSING_THINK = re.compile(r"(\s*</think>)?")
_REPLIED = Said("tool", [REPLY])
_FURTHER = [Said("user", ["\ue010"]), Said("assistant", ["\ue011"])]


class Endings:
    """The tokens with which a template ends an assistant's turn."""

    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary) -> None:
        self._template = template
        self._token = re.compile(rf"{vocabulary.control_pattern}|<\|\w+\|?>")
        leading = re.match(vocabulary.control_pattern, template.ending)
        # Some templates, LLaVA 1.5's among them, write nothing after an answer. A model must still learn to stop.
        self.last: str = leading[0] if leading else template.ending or template.tokenizer.eos_token or ""
        if not self.last:
            raise ConfigError("nothing ends an answer: the template writes no end token and the tokenizer has no EOS.")
        following = _between(template.probe([ASKED, ANSWERED, *_FURTHER]), ANSWER, "\ue010").lstrip()
        other = None if following.startswith(self.last) else self._token.match(following)
        self.earlier: str = other[0] if other else self.last
        """Of an answer that a question follows. gpt-oss has another token for it, and GLM the question's header."""

    @cached_property
    def call(self) -> str:
        """Of a turn that calls a tool."""
        alone = self._template.probe([ASKED, CALLING]).partition(ARGUMENT)[2]
        if not alone or self.last in alone:
            return self.last
        if self._template.ending:
            return str((self._token.findall(alone) or [self.last])[-1])
        replied = _between(self._template.probe([ASKED, CALLING, _REPLIED, ANSWERED]), ARGUMENT, REPLY)
        header = self._token.search(replied, len(_shared_start(alone, replied)))
        return header[0] if header else self.last

    @property
    def stops(self) -> list[str]:
        """Those at which generation ends. One that also ends the reasoning, as gpt-oss's does, is not among them."""
        return [self.last, self.call, *([] if self._template.ending else [self.earlier])]


class Span(NamedTuple):
    turn: int
    start: int
    end: int
    unended: bool
    """The template writes no end token here, so one must be added."""


@dataclass(frozen=True, slots=True)
class Located:
    text: str
    spans: list[Span]
    left_out: bool
    """Whether the template dropped reasoning or words of an assistant's turn."""


class _Mark(NamedTuple):
    turn: int
    kind: str
    """`text`, `reasoning` or `call`."""
    at: int = -1


class SpanFinder:
    def __init__(self, template: ChatTemplate, endings: Endings) -> None:
        self.template, self.endings = template, endings

    def __call__(self, turns: Sequence[Said[Content]], tools: Sequence[str], all_reasoning: bool = False) -> Located:
        marker = _Marker()
        marked_turns = [marker.turn(number, turn) for number, turn in enumerate(turns)]
        marked = self._render(marked_turns, tools)
        if _NUMBERED.sub("", marked) != self._render(turns, tools):
            raise BadSample(REWRITTEN)
        questions = [number for number, turn in enumerate(turns) if turn.role == "user"]
        for start, end in pairwise(questions if all_reasoning else ()):
            own = {_spelt(number): mark for number, mark in enumerate(marker.marks) if start < mark.turn < end}
            if any(turns[mark.turn].loss and spelt not in marked for spelt, mark in own.items()):
                marked = _with_last_round(marked, self._render(marked_turns[:end], tools), own)
        text, found = marker.found_in(marked)
        missing = [mark for number, mark in enumerate(marker.marks) if number not in found]
        shown = {mark.turn for mark in found.values()}
        if any(mark.kind == "call" or mark.turn not in shown for mark in missing):
            raise BadSample(REWRITTEN)
        return Located(text, list(self._spans(text, turns, list(found.values()))), bool(missing))

    def _render(self, turns: Sequence[Said[Content]], tools: Sequence[str]) -> str:
        """A template that writes JSON or Python's notation may spell our marks as escapes."""
        return _ESCAPED_MARK.sub(lambda found: chr(int(found[1], 16)), self.template.render(turns, tools))

    def _spans(self, text: str, turns: Sequence[Said[Content]], marks: Sequence[_Mark]) -> Iterator[Span]:
        """A turn has two spans where the template puts replies between its calls and its words, as Gemma 4's does."""
        runs = [list(run) for _, run in groupby(marks, lambda mark: mark.turn)]
        limits = [*(run[0].at for run in runs[1:]), len(text)]
        reached, begun = 0, set()
        for run, limit in zip(runs, limits, strict=True):
            number, start = run[0].turn, run[0].at
            turn = turns[number]
            if turn.role != "assistant":
                reached = run[-1].at
                continue
            if number not in begun and not is_plain(turn):
                start = reached + self._header_length(text[reached:start], turns[number - 1].role)
            reached, ended = self._end(text, run[-1], limit)
            yield Span(number, start, reached, unended=not ended and number not in begun)
            begun.add(number)

    def _header_length(self, gap: str, previous_role: str) -> int:
        """How much of the text before a turn's first mark is not the assistant's to write."""
        for header in self._headers[previous_role]:
            if header in gap:
                return len(gap) - len(gap[gap.index(header) + len(header) :].lstrip())
        if previous_role == "tool" and self._words_follow_replies:
            return 0
        raise BadSample(REWRITTEN)

    @cached_property
    def _words_follow_replies(self) -> bool:
        text = self.template.probe([ASKED, CALLING._replace(content=[ANSWER]), _REPLIED, _FURTHER[1]])
        return ANSWER in text.partition(REPLY)[2]

    @cached_property
    def _headers(self) -> dict[str, list[str]]:
        """What can stand between a question or a reply and the assistant's own text, the surest first."""
        return {
            "user": self._headers_after([ASKED], QUESTION),
            "tool": self._headers_after([ASKED, CALLING, _REPLIED], REPLY),
        }

    def _headers_after(self, before: list[Said[Content]], last_text: str) -> list[str]:
        def following(*turns: Said[Content], prompting: bool = False) -> str:
            return self.template.probe([*before, *turns], prompting=prompting).partition(last_text)[2]

        plain = [text.partition(ANSWER)[0] for text in (following(ANSWERED), following(ANSWERED, *_FURTHER)) if text]
        prompt = following(prompting=True)
        others = [prompt] if prompt != following() else []
        others += [following(ANSWERED._replace(reasoning=REASONING)), following(CALLING)]
        shared = [_shared_start(plain[0], other) for other in others if plain and other]
        return [*sorted(plain, key=len, reverse=True), *shared]

    def _end(self, text: str, last: _Mark, limit: int) -> tuple[int, bool]:
        """Where the span whose last mark this is ends, and whether an end token is in it."""
        endings = [self.endings.call] if last.kind == "call" else []
        pattern = "|".join(map(re.escape, [*endings, self.endings.last, self.endings.earlier]))
        if ending := re.compile(pattern).search(text, last.at, limit):
            return ending.end(), True
        if last.kind == "text":
            closing = _CLOSING_THINK.match(text, last.at)
            return closing.end() if closing else last.at, False
        if limit < len(text):
            raise BadSample("the chat template writes no end token after a call.")
        return len(text.rstrip()), False


def _spelt(number: int) -> str:
    return f"\ufdd2{number}\ufdd3"


def _with_last_round(whole: str, shorter: str, own: Collection[str]) -> str:
    """A chat's marked text, with a round's answers as they are written in a shorter chat that ends with them.

    `own` are the marks of those answers. What is replaced runs from the mark before them to their last one.
    """
    marks = [found[0] for found in _NUMBERED.finditer(shorter)]
    before = "".join(list(takewhile(lambda mark: mark not in own, marks))[-1:])
    if before not in whole or not marks or marks[-1] not in whole:
        return whole
    written = shorter[shorter.index(before) : shorter.index(marks[-1])]
    return whole[: whole.index(before)] + written + whole[whole.index(marks[-1]) :]


def thinks(turn: Said[Content]) -> bool:
    """Whether it is an answer with reasoning, in a field of its own or in think tags."""
    has_tag = any("</think>" in text for text in texts_in(turn.content))
    return turn.role == "assistant" and bool(turn.reasoning or has_tag)


def is_plain(turn: Said[Content]) -> bool:
    """Whether the turn is only text, which a template writes in one piece."""
    return not (turn.role == "tool" or turn.calls or thinks(turn))


class _Marker:
    """Puts numbered marks into turns, and finds them again in the rendered text."""

    def __init__(self) -> None:
        self.marks: list[_Mark] = []

    def turn(self, number: int, turn: Said[Content]) -> Said[Content]:
        if turn.role == "system":
            return turn
        words = _Mark(number, "text")
        return turn._replace(
            content=[self._around_each(item, words) if isinstance(item, str) else item for item in turn.content],
            reasoning=self._around(turn.reasoning, _Mark(number, "reasoning")),
            calls=[replace(call, name=call.name + self._new(_Mark(number, "call"))) for call in turn.calls],
        )

    def _around_each(self, text: str, mark: _Mark) -> str:
        """Templates split an answer at its think tags, so each part has its own marks."""
        parts = THINK_TAG.split(text)
        return "".join(part if THINK_TAG.fullmatch(part) else self._around(part, mark) for part in parts)

    def _around(self, text: str, mark: _Mark) -> str:
        """Outer white space stays outside the marks, where a template that trims can reach it."""
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        return f"{before}{self._new(mark)}{core}{self._new(mark)}{after}"

    def _new(self, mark: _Mark) -> str:
        self.marks.append(mark)
        return _spelt(len(self.marks) - 1)

    def found_in(self, marked: str) -> tuple[str, dict[int, _Mark]]:
        """The text without marks, and each mark's first place in it. A call's name may come again, above its reply."""
        first, *rest = _NUMBERED.split(marked)
        found, at = dict[int, _Mark](), len(first)
        for number, piece in zip(map(int, rest[0::2]), rest[1::2], strict=True):
            found.setdefault(number, self.marks[number]._replace(at=at))
            at += len(piece)
        return first + "".join(rest[1::2]), found


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _shared_start(first: str, second: str) -> str:
    """In whole words and tags, so that `<think>` and `<tool_call>` share nothing."""
    pairs = zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    return "".join(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

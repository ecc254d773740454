"""Plan a conversation's tokens and views so that they fit, and later render its tiles."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, islice
from typing import cast

import numpy as np
from PIL import Image

from lit_mm.batches.clips import form_of, whole_pictures
from lit_mm.batches.views import PictureView, ViewChooser, owners, placed_text, write_region
from lit_mm.conversation import THINK_TAG, Conversation, Listing, Part, Picture, Turn, Verbatim
from lit_mm.errors import BadSample, EmptyAnswer, TooLong
from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Target
from lit_mm.sources.headers import sized
from lit_mm.text.masking import EMPTY_ANSWER, Piece, Text, TextEncoder, Tokens, with_strings
from lit_mm.text.templates import Said
from lit_mm.vision import rendering
from lit_mm.vision.decoding import Decoded, Pixels
from lit_mm.vision.device_tiles import Tile, late_tiles
from lit_mm.vision.geometry import Tiling, View
from lit_mm.vision.image_cache import cached_crop
from lit_mm.vision.patches import paint

MAX_TILES_PER_SAMPLE = 2048
HUGE_TEXT = 200_000
"""Characters. Of a longer text only the start is tokenised, which takes some 400 bytes for each character."""
LONGEST_EVALUATED = 32_768
"""Tokens. Outside training nothing is cut, and only a sample beyond both this and `max_length` is too long."""
MANY_TURNS = 64
"""Of a chat with more, the words are counted first, so that it is not written out if it cannot fit."""


@dataclass(frozen=True, slots=True)
class Plan:
    """A conversation as tokens and views."""

    tokens: Tokens
    pictures: list[PictureView]
    turns: Sequence[Turn]
    """Those that fitted."""
    question: str
    answer: str
    """The last of each, as text with its boxes."""
    truncated: bool = False
    is_head: bool = False
    """Whether only the start of a huge text was written, so that the sample is longer than its tokens."""

    @property
    def tiles(self) -> int:
        return sum(picture.tiling.count for picture in self.pictures)

    def with_frame(self, target: Target) -> Target:
        """The target with the frame in which the last answer's boxes are written."""
        views = [seen.view for seen in self.pictures if seen.picture.crop is None]
        if not views:
            return target
        inverse = tuple(map(tuple, np.linalg.inv(views[-1].matrix).tolist()))
        return replace(target, to_original=inverse, input_size=views[-1].size)


@dataclass(frozen=True)
class Encoder:
    """The same one serves training, evaluation and `lit-mm chat`, so their prompts cannot differ."""

    chat_format: ChatFormat
    views: ViewChooser
    max_length: int
    template: str | None = None
    exact_pixels: bool = False
    truncate: bool = False
    all_reasoning: bool = False
    """Keep the reasoning of earlier rounds, which some templates drop, so that it is trained on."""
    resize_on_device: bool = False
    text: TextEncoder = field(init=False)

    def __post_init__(self) -> None:
        # Built now, so that a template that cannot work fails at set-up and not in a worker.
        object.__setattr__(self, "text", self.chat_format.encoder(self.template))

    def plan(self, conversation: Conversation, seed: int) -> Plan:
        """What is too long is bad, or under `truncate` loses last turns, first ones without loss, then its tail."""
        turns = conversation.turns
        if len(turns) > MANY_TURNS and self._overflows(turns, self._count):
            self._check_all(conversation, seed)
            length = f"over {2 * self.max_length:,}"
        else:
            plan = self.draft(conversation, turns, seed)
            if self.fits(plan):
                return self.cut(plan)
            length = "at least " * plan.is_head + f"{len(plan.tokens.ids):,}"
        if not self.truncate:
            raise TooLong(f"it has {length} tokens, and max_length is {self.max_length}.")
        plan = self.draft(conversation, self._fitting_turns(conversation, seed), seed)
        return self.cut(replace(plan, truncated=True))

    def _fitting_turns(self, conversation: Conversation, seed: int) -> tuple[Turn, ...]:
        """As many as fit, or else the fewest."""
        turns, count = conversation.turns, cache(self._count)

        def fits(kept: Sequence[Turn]) -> bool:
            if len(kept) > MANY_TURNS and self._overflows(kept, count):
                return False
            return self.fits(self.draft(conversation, kept, seed))

        ends = _ends(conversation)
        if len(ends) > 1:
            ends = ends[: max(1, bisect_left(ends, True, key=lambda end: not fits(turns[:end])))]
        turns = turns[: ends[-1]]
        if len(ends) == 1:
            # No turn before the last one is an end, so none of those that go is trained on.
            starts = [number for number, turn in enumerate(turns) if turn.role == "user"]
            from_turn = partial(_from_turn, turns, list(_numbered_pictures(turns)))
            fitting = bisect_left(starts[:-1], True, key=lambda start: fits(from_turn(start)))
            turns = from_turn(starts[fitting]) if fitting else turns
        return turns

    def _overflows(self, turns: Sequence[Turn], count: Callable[[str], int]) -> bool:
        """Whether the words of the prompt alone are far too many. It reads no more turns than it takes to tell.

        Texts can have more tokens apart than together, so they must have twice `max_length`.
        """
        totals = accumulate(map(count, _sure_texts(islice(turns, len(turns) - 1))))
        return any(total > 2 * self.max_length for total in totals)

    def _count(self, text: str) -> int:
        """A turn takes a token even if it has no words."""
        return max(1, self.chat_format.vocabulary.count(self.head(text)))

    def _check_all(self, conversation: Conversation, seed: int) -> None:
        """A fault makes the sample bad also where it lies in a turn that is cut off."""
        self._views(conversation, conversation.turns, seed)
        for turn in conversation.turns:
            if turn.role == "assistant" and not turn.calls and all(map(_is_blank, turn.parts)):
                raise EmptyAnswer(EMPTY_ANSWER)

    def _views(self, conversation: Conversation, turns: Sequence[Turn], seed: int) -> list[PictureView]:
        """The images of turns that are cut off keep their share, so that no size depends on the text."""
        if sum(isinstance(part, Picture) for turn in turns for part in turn.parts) > MAX_TILES_PER_SAMPLE:
            raise BadSample(f"it has more than {MAX_TILES_PER_SAMPLE:,} images.")
        # The views of a pair must suit the words and the boxes of both answers.
        return self.views((*turns, *conversation.rejected), whole_pictures(conversation.turns), seed)

    def fits(self, plan: Plan) -> bool:
        """What follows the last token with a loss need not."""
        return plan.tokens.answer_start < self.max_length and not plan.tokens.supervised[self.max_length :].any()

    def cut(self, plan: Plan) -> Plan:
        tokens = plan.tokens
        is_list = any(isinstance(part, Listing) for part in plan.turns[-1].parts)  # Evaluation scores an open one too.
        if not tokens.supervised.any() and not is_list:
            raise BadSample("no token of the answer carries a loss.")
        if len(tokens.ids) <= self.max_length:
            return plan
        ids, supervised = tokens.ids[: self.max_length], tokens.supervised[: self.max_length]
        if not supervised.any():
            raise TooLong(f"the prompt alone has {tokens.answer_start} tokens, and max_length is {self.max_length}.")
        truncated = plan.truncated or not self.fits(plan)
        return replace(plan, tokens=replace(tokens, ids=ids, supervised=supervised), truncated=truncated)

    def head(self, text: str) -> str:
        """Of a huge text, a start that is longer than `max_length`, on each side of a think tag."""
        if len(text) <= HUGE_TEXT:
            return text
        parts = THINK_TAG.split(text, maxsplit=2)
        return "".join(self.chat_format.vocabulary.head(part, self.max_length) for part in parts)

    def _heads(self, turn: Said[Piece]) -> Said[Piece]:
        if not (turn.reasoning or turn.calls or any(len(piece.text) > HUGE_TEXT for piece in turn.content)):
            return turn
        return turn._replace(
            content=[p._replace(text=self.head(p.text)) if isinstance(p, Text) else p for p in turn.content],
            reasoning=self.head(turn.reasoning),
            calls=tuple(replace(call, arguments=with_strings(call.arguments, self.head)) for call in turn.calls),
        )

    def draft(self, conversation: Conversation, turns: Sequence[Turn], seed: int) -> Plan:
        """The plan of these turns, whatever its length."""
        return self.write(conversation, turns, self._views(conversation, turns, seed))

    def write(self, conversation: Conversation, turns: Sequence[Turn], seen: list[PictureView]) -> Plan:
        """As `draft`, with the views of the turns' pictures given."""
        written = self.said(turns, seen)
        heads, tools = list(map(self._heads, written)), tuple(with_strings(t, self.head) for t in conversation.tools)
        tokens = self.text(heads, conversation.supervise, tools, self.all_reasoning)
        asked = next(turn for turn in reversed(written) if turn.role == "user")
        question, answer = (
            "".join(p.text for p in turn.content if isinstance(p, Text)).strip() for turn in (asked, written[-1])
        )
        return Plan(tokens, seen, turns, question, answer, is_head=heads != written or tools != conversation.tools)

    def said(self, turns: Sequence[Turn], seen: list[PictureView]) -> list[Said[Piece]]:
        """The turns as text, with their boxes written in the views of their pictures."""
        codec, written = self.chat_format.codec, list[Said[Piece]]()
        pictures, owner_of = iter(seen), iter(owners([part for turn in turns for part in turn.parts]))
        latest: PictureView | None = None

        def placed(text: str) -> str:
            return text if latest is None else placed_text(text, latest, codec)

        for turn in turns:
            pieces: list[Piece] = []
            for part, owner in zip(turn.parts, owner_of, strict=False):
                latest = None if owner is None else seen[owner]
                if isinstance(part, str):
                    pieces.append(Text(part, control=True) if isinstance(part, Verbatim) else Text(placed(part)))
                elif isinstance(part, Picture):
                    pieces.append(self.chat_format.family.media_text(next(pictures).tiling))
                else:
                    pieces += write_region(part, seen[owner or 0].view, codec)
            calls = tuple(replace(call, arguments=placed(call.arguments)) for call in turn.calls)
            reasoning = turn.reasoning and placed(turn.reasoning)
            written.append(Said(turn.role, pieces, turn.loss, reasoning, calls, turn.call_id, turn.tool_name))
        return written

    def for_processor(self, seen: PictureView) -> Image.Image:
        """The image of which the model's own processor makes this view's tiles. A lone tile needs no more work."""
        if seen.tiling.count > 1:
            pixels = rendering.render(self._decoded(replace(seen, view=seen.staged)), seen.staged, self._fill)
        else:
            pixels = cast(Pixels, replace(self, resize_on_device=False)._tiles(seen)[0])
        return Image.fromarray(np.ascontiguousarray(pixels))

    @property
    def _fill(self) -> rendering.Colour:
        red, green, blue = (int(255 * value) for value in self.chat_format.family.layout.mean)
        return red, green, blue

    def _decoded(self, seen: PictureView) -> Decoded:
        picture = seen.picture
        decoded = rendering.load(picture.image, seen.view, picture.hidden, picture.window, full_scale=self.exact_pixels)
        paint(decoded, picture.pasted)
        return decoded

    def render(self, plan: Plan) -> list[Tile]:
        if plan.tiles > MAX_TILES_PER_SAMPLE:
            raise BadSample(f"it has {plan.tiles:,} tiles, and the limit is {MAX_TILES_PER_SAMPLE:,}.")
        return [tile for seen in plan.pictures for tile in self._tiles(seen)]

    def _tiles(self, seen: PictureView) -> Sequence[Tile]:
        picture, view, tiling, family = seen.picture, seen.view, seen.tiling, self.chat_format.family
        fill, recolour = self._fill, self.views.augmentation.recolour
        if seen.frames:
            return self._frames(seen, fill)
        if picture.crop is not None and not picture.vary and tiling.count == 1:
            return [recolour(cached_crop(picture.image, view, picture.hidden, fill), seen.seed)]
        decoded = self._decoded(seen)
        if self.exact_pixels and picture.crop is None:
            staged = recolour(rendering.render(decoded, seen.staged, fill), seen.seed)
            tiles = family.exact_tiles(Image.fromarray(np.ascontiguousarray(staged)), tiling)
            if tiles is not None and len(tiles) == tiling.count:
                return tiles
        if late := self._late_tiles(decoded, view, tiling, fill):
            return late
        canvas = recolour(rendering.render(decoded, view, fill), seen.seed)
        tiles = rendering.cut(canvas, tiling)
        of_canvas = self.views.augmentation.photometric or rendering.thumbnail_is_of_canvas(decoded, view)
        if tiling.thumbnail and of_canvas:
            tiles.append(rendering.resize(canvas, tiling.tile))
        elif tiling.thumbnail:
            tiles.append(rendering.render(decoded, view.resized(*tiling.tile), fill))
        return tiles

    def _late_tiles(self, decoded: Decoded, view: View, tiling: Tiling, fill: rendering.Colour) -> list[Tile]:
        """Empty where the worker is to make the tiles. Photometric steps need them there."""
        if not self.resize_on_device or self.views.augmentation.photometric:
            return []
        return late_tiles(decoded, view, tiling, fill)

    def _frames(self, seen: PictureView, fill: tuple[int, int, int]) -> Sequence[Tile]:
        view = seen.staged if self.exact_pixels else seen.view
        frames: list[Tile] = []
        for frame in seen.frames:
            frame = sized(frame) if frame.width is None else frame
            if frame.size != seen.picture.image.size:
                raise BadSample(f"the frames {seen.picture.image} and {frame} of one clip differ in size.")
            decoded = rendering.load(frame, view, seen.picture.hidden, full_scale=self.exact_pixels)
            late = self._late_tiles(decoded, view, Tiling(view.size), fill)
            frames += late or [self.views.augmentation.recolour(rendering.render(decoded, view, fill), seen.seed)]
        if not self.exact_pixels:
            return frames
        return form_of(self.chat_format.family).exact_frames(cast(list[Pixels], frames), seen.tiling)


def _ends(conversation: Conversation) -> list[int]:
    """The numbers of turns after which the conversation may end: each has an answer that carries loss."""
    turns = conversation.turns
    if conversation.supervise == "last":
        return [len(turns)]
    return [end for end, turn in enumerate(turns, 1) if turn.role == "assistant" and turn.loss] or [len(turns)]


def _sure_texts(turns: Iterable[Turn]) -> Iterator[str]:
    """What every template writes of each turn. Some drop reasoning, also inside an answer, or words beside a call."""
    for turn in turns:
        texts = [] if turn.role == "system" or turn.calls else [part for part in turn.parts if isinstance(part, str)]
        yield "".join(texts).rpartition("</think>")[2]


def _is_blank(part: Part) -> bool:
    return isinstance(part, str) and not part.strip()


def _numbered_pictures(turns: Sequence[Turn]) -> Iterator[tuple[int, Picture]]:
    """Those outside the system turn, each with the number of its turn."""
    for number, turn in enumerate(turns):
        for part in turn.parts:
            if isinstance(part, Picture) and turn.role != "system":
                yield number, part


def _from_turn(turns: Sequence[Turn], numbered: Sequence[tuple[int, Picture]], start: int) -> tuple[Turn, ...]:
    """Without the rounds before this user turn. Their pictures move into it, as later questions are about them."""
    pictures = [picture for number, picture in numbered if number < start]
    opening = [turn for turn in turns[:1] if turn.role == "system"]
    return *opening, replace(turns[start], parts=(*pictures, *turns[start].parts)), *turns[start + 1 :]

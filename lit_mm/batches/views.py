"""Draw the view of each picture in a conversation, and write its boxes in that view. No pixel is read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lit_mm.batches.budget import ImageBudget
from lit_mm.batches.clips import form_of, frame_tiling, sampled
from lit_mm.conversation import Boxes, Listing, Part, Picture, Points, Turn
from lit_mm.errors import BadSample, OutsideImage
from lit_mm.runtime.seeding import generator, stable_hash
from lit_mm.samples import ImageRef, Object, Polygon, Size, hull
from lit_mm.sources.headers import sized
from lit_mm.text.codecs import NOTHING, Codec, Group, Pixels, Plain
from lit_mm.text.masking import Text
from lit_mm.text.written_boxes import (
    asks_for_coordinates,
    has_coordinates,
    has_location_tokens,
    is_within,
    shapes_spoken_of,
    with_pixels_moved,
)
from lit_mm.vision.augmentation import Augmentation, speaks_of_sides
from lit_mm.vision.geometry import Tiling, Timing, View, object_view, transform

Region = Boxes | Points | Listing
_DRAWS = 20


@dataclass(frozen=True, slots=True)
class PictureView:
    """A picture, and how the model is to see it."""

    picture: Picture
    view: View
    """Ends on the tiling's canvas."""
    tiling: Tiling
    staged: View
    """The view before the model's own resize."""
    seed: int
    frames: Sequence[ImageRef] = ()
    """Of a clip. They share the view and the seed, and `picture.image` is the first."""
    bare_shapes: tuple[int, ...] = ()
    """How many bare numbers make a place in the conversation's text, going by its words."""


@dataclass(frozen=True)
class ViewChooser:
    """Draws augmentations until one keeps in view all that the text depends on."""

    budget: ImageBudget
    augmentation: Augmentation
    framing: Augmentation
    """What is left when there is no augmentation, or no draw of it keeps the boxes in view."""
    may_flip: bool = True
    may_crop: bool = True
    """False for a task with boxes, whose images are shown whole also where no answer is known."""

    def __call__(self, turns: Sequence[Turn], sharing: int, seed: int) -> list[PictureView]:
        """`sharing` is the number of images and clips that share the budget."""
        parts = [part for turn in turns for part in turn.parts]
        self.budget.family.check(parts)
        text = " ".join(words for turn in turns for words in _words(turn))
        regions = regions_by_picture(parts)
        pictures = [part for part in parts if isinstance(part, Picture)]
        several = sum(picture.clip is None for picture in pictures) > 1
        return [
            self._choose(picture, regions.get(number, []), text, max(1, sharing), several, stable_hash(seed, number))
            for number, picture in enumerate(pictures)
        ]

    def _choose(
        self, picture: Picture, regions: list[Region], text: str, sharing: int, several: bool, seed: int
    ) -> PictureView:
        timing, frames = None, list[ImageRef]()
        if picture.clip is not None:
            timing, frames = sampled(picture.clip, self.budget, sharing)
            picture = replace(picture, image=frames[0])
        if picture.image.width is None:
            picture = replace(picture, image=sized(picture.image))
        size = View.of(picture.image.size, picture.image.size, part=picture.window).size
        tiling_of = partial(self._tiling, sharing, several, picture, timing)
        natural = tiling_of(size)
        if picture.crop is not None:
            view = object_view(size, picture.crop, natural.canvas, generator(seed) if picture.vary else None)
            return PictureView(picture, view, natural, view, seed)
        chain, may_flip, has_places = self.augmentation, self.may_flip, has_coordinates(text)
        bare_shapes = shapes_spoken_of(text) if has_places else ()
        if chain.geometry:
            may_flip = may_flip and not speaks_of_sides(text)
            # Coordinates in the text may be in a form that we cannot move, so the image is only fitted.
            chain = self.framing if has_places else chain
        shows_all = not self.may_crop or regions or picture.keep or has_places
        start = View.of(size, natural.canvas, may_flip, picture.window)
        _check_listings(start, picture, regions)
        for draw, steps in enumerate([chain] * _DRAWS * bool(chain.geometry) + [self.framing]):
            staged = steps.move(start, generator(seed, draw)) if steps.geometry else start
            tiling = natural if staged.size in (size, natural.canvas) else tiling_of(staged.size)
            if tiling.fit == "crop" and (shows_all or asks_for_coordinates(text)):
                # A centre crop would hide what the text is about.
                tiling = replace(tiling, fit="stretch" if has_location_tokens(text) else "pad")
            view = staged.fitted(tiling.canvas, tiling.fit, tiling.zoom)
            if view.window and _keeps(view, picture, regions) and (may_flip or not view.mirrored):
                return PictureView(picture, view, tiling, staged, seed, frames, bare_shapes)
        raise OutsideImage(f"a box or point lies outside the image {picture.image}.")

    def _tiling(self, sharing: int, several: bool, picture: Picture, timing: Timing | None, size: Size) -> Tiling:
        budget, family = self.budget, self.budget.family
        if timing is not None:
            form, frames = form_of(family), len(timing.indexes)
            cap = budget.cap(sharing * math.ceil(frames / form.step))
            return replace(form.tiling(size, frames, cap), timing=timing)
        if picture.crop is not None:
            tiling = family.crop_tiling()
        elif picture.in_video:
            tiling = frame_tiling(budget, size, sharing)
        else:
            tiling = family.tiling(size, budget.cap(sharing))
        return family.among_others(tiling) if several else tiling


def _words(turn: Turn) -> Iterator[str]:
    yield turn.reasoning
    yield from (f"{call.name} {call.arguments}" for call in turn.calls)
    for part in turn.parts:
        if isinstance(part, str):
            yield part
        elif isinstance(part, Listing):
            yield from (item.category for item in part.objects)


def regions_by_picture(parts: Sequence[Part]) -> dict[int, list[Region]]:
    regions: dict[int, list[Region]] = {}
    for part, owner in zip(parts, owners(parts), strict=True):
        if isinstance(part, Region):
            if owner is None:
                raise BadSample("the conversation has boxes or points, and no image.")
            regions.setdefault(owner, []).append(part)
    return regions


def owners(parts: Sequence[Part]) -> list[int | None]:
    """For each part, the number of the latest picture that is no crop; before the first one, of that."""
    pictures = [part for part in parts if isinstance(part, Picture)]
    owner = next((number for number, picture in enumerate(pictures) if picture.crop is None), None)
    found, seen = [], 0
    for part in parts:
        if isinstance(part, Picture):
            owner, seen = seen if part.crop is None else owner, seen + 1
        found.append(owner)
    return found


def _check_listings(whole: View, picture: Picture, regions: Sequence[Region]) -> None:
    """A list may lose objects to a crop. If the whole image shows none of them, the annotation is at fault."""
    for region in regions:
        if isinstance(region, Listing) and region.objects and not any(map(whole.box, region.objects)):
            item, (width, height) = region.objects[0], whole.size
            raise OutsideImage(
                f"the {item.category or 'box'} at {[round(value, 1) for value in item.box or ()]} lies outside the "
                f"{width}×{height} image {picture.image}, so the answer would say that there is none."
            )


def _keeps(view: View, picture: Picture, regions: Sequence[Region]) -> bool:
    for region in regions:
        if isinstance(region, Boxes) and not all(_shape(view, item, region.oriented) for item in region.objects):
            return False
        if isinstance(region, Points) and not all(map(view.point, region.points)):
            return False
        if isinstance(region, Listing) and region.incomplete:
            shapes = [_shape(view, item, region.oriented) for item in region.objects]
            if shapes and not any(shapes):
                return False  # Nothing true would be left to say.
    return all(map(view.shows_all_of, picture.keep))


def _shape(view: View, item: Object, oriented: bool) -> Polygon:
    return (view.quad(item) if oriented else view.box(item)) or ()


def placed_text(text: str, seen: PictureView, codec: Codec) -> str:
    """The text with the coordinates that are written in it as the model is to read them.

    A model that counts in pixels counts those of its input, so they move with the image. Thousandths need not.
    """
    if isinstance(codec, Plain) or not has_coordinates(text):
        return text
    view = seen.view
    if type(codec) is Pixels:
        text = with_pixels_moved(text, seen.picture.image.size, partial(transform, view.matrix), seen.bare_shapes)
    for _, shape in codec.scan(text, view.size, 4):
        if not is_within(shape, view.size):
            raise BadSample(
                f"its text has coordinates that lie outside the image {seen.picture.image} as this model counts "
                "them. If they are pixels, write them as `bbox_2d` or `point_2d` and set codec=pixels."
            )
    return text


def write_region(region: Region, view: View, codec: Codec) -> list[Text]:
    if isinstance(region, Points):
        return codec.write([Group("", [view.point(point) or () for point in region.points])], view.size)
    shapes = [(item.category, _shape(view, item, region.oriented)) for item in region.objects]
    if isinstance(region, Boxes):
        return codec.write([Group("", [shape for _, shape in shapes])], view.size)
    by_category: dict[str, list[Polygon]] = {}
    for category, shape in sorted((pair for pair in shapes if pair[1]), key=lambda pair: hull(pair[1])[1::-1]):
        by_category.setdefault(category, []).append(shape)
    groups = [
        Group(name * region.labelled, found, name not in region.incomplete) for name, found in by_category.items()
    ]
    if not groups:
        return [Text(NOTHING, loss=not region.incomplete)]
    pieces = codec.write(groups, view.size)
    end = pieces.pop().text if isinstance(codec, Pixels) else ""  # JSON's bracket closes the list of every category.
    return [*pieces, Text(end, loss=not region.incomplete)]

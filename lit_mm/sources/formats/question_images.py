"""The images of a question: in one field, in numbered columns, by id or as options, and the tags that place them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from lit_mm.errors import DataError
from lit_mm.samples import ImageRef
from lit_mm.sources.diagnostics.field_kinds import columns_line, holds_image
from lit_mm.sources.formats.choice_answers import survey_of
from lit_mm.sources.formats.choice_options import has_option_fields, options_of
from lit_mm.sources.images import embedded_or_named, is_image
from lit_mm.sources.parsing.records import Record, as_id, as_list, as_texts, read_records
from lit_mm.sources.parsing.tables import fold
from lit_mm.sources.source import Source

_MARKER = "<image>"
_LONGEST_INDEX = 64
_NUMBERED = re.compile(r"(?:image|img)(\d\d?)")
_IMAGE_FIELD = re.compile(
    r"(?!num|n(?:im|p)|has|is|with|use|max|min|total).*(?:image|img|picture|photo|figure|screenshot|^pic)s?"
    r"(?:id|url|uri|link|path|file|filename|filepath|name|key|src|bytes|data|base64|b64|str|list)?s?\d*"
)
"""Of a folded name: `img_id` and `question_photo`, but not `image_width` or `num_images`."""
_NUMBERED_TAG = re.compile(r"<\|?(?:image|img|picture)[ _-]?(\d{1,3})\|?>", re.IGNORECASE)
"""Such as `<image1>`, `<image 2>`, `<image_3>` and `<|image_1|>`."""


def images_of(source: Source, file: str, record: Record) -> list[ImageRef]:
    if (cell := record.get("image")) is not None:
        may_be_index = record.has("index") and isinstance(cell, str | int) and len(str(cell)) <= _LONGEST_INDEX
        if may_be_index and not is_image(str(cell)) and (shared := source.once(_by_index, file).get(as_id(cell))):
            return shared
        return [source.image(name, file) for name in as_texts(cell)]
    if record.look("image_id") is not None:
        return [_by_id(source, file, as_id(record.get("image_id")))]
    numbered = {int(match[1]): name for name in record.values if (match := _NUMBERED.fullmatch(fold(name)))}
    names = [record.get(numbered[number]) for number in sorted(numbered)]
    while names and names[-1] is None:
        names.pop()
    if None in names:
        raise DataError(f"{numbered[sorted(numbered)[names.index(None)]]} is empty, and a later image is not.")
    if not names:
        _check_meant_without_image(source, file, record, has_columns=bool(numbered))
    return [source.image(name, file) for name in names]


def check_no_unread_image(record: Record, role_of_ids: str = "image") -> None:
    """For a record without an image, once it is read: an image under an unknown name must not make it one of text."""
    for name, value in record.values.items():
        if name in record.values.hidden or name in record.values.read:
            continue
        if holds_image(value) or (_IMAGE_FIELD.fullmatch(fold(name)) and _is_filled(value)):
            role = role_of_ids if re.search(r"id$", fold(name)) else "image"
            raise DataError(
                f"the record has no image, and its field {name!r} seems to hold one. "
                f"Set {columns_line(record, {role: name})}, or `ignore: [{name}]`."
            )


def _is_filled(value: object) -> bool:
    return not isinstance(value, bool) and any(item not in (None, "", {}) for item in as_list(value))


def _check_meant_without_image(source: Source, file: str, record: Record, has_columns: bool) -> None:
    check_no_unread_image(record, "image_id")
    if video := record.field_for("video"):
        raise DataError(f"a question cannot have a video. Write it as a conversation, or set `ignore: [{video}]`.")
    has_field = has_columns or record.has("image")
    if not has_field and "image" in source.columns and not survey_of(source, file).has_images:
        record.need("image")
    with suppress(DataError):  # Options that cannot be read have their own message.
        if options_of(record):
            return
    if has_option_fields(record) or survey_of(source, file).has_options:
        source.notes["open questions without an image, among multiple-choice ones, are read as text"] += 1
    elif has_field or survey_of(source, file).has_images:
        raise DataError("the question has no image. Name one, or write a question in words alone as a conversation.")
    else:
        record.need("image")


def with_option_images(
    source: Source, file: str, texts: list[str], images: list[ImageRef]
) -> tuple[list[str], list[ImageRef]]:
    """`texts` are the question, the hint and the options. An option that names an image file becomes that image."""
    question, hint, *options = texts
    names = [option for option in options if is_image(option)]
    if not names:
        return texts, images
    missing = [name for name in names if not source.finder.look(name, source.roots(file))]
    if missing or any(_MARKER in option for option in options):
        cause = f"{missing[0]!r} is not found" if missing else f"other options have {_MARKER} markers"
        note = "options that name image files are read as text"
        fix = "Set `images` to their folder, or `task: vqa` if they are text."
        source.doubt(note, f"options name image files, and {cause}. {fix}", note=note)
        return texts, images
    markers = (question + hint).count(_MARKER)
    if markers == 0:
        question = _MARKER * len(images) + question
    elif markers == 1:
        question, hint = (text.replace(_MARKER, _MARKER * len(images)) for text in (question, hint))
    shown = [_MARKER if is_image(option) else option for option in options]
    return [question, hint, *shown], [*images, *(source.image(name, file) for name in names)]


def _by_index(source: Source, file: str) -> dict[str, list[ImageRef]]:
    """VLMEvalKit writes an image once, as base64. Other rows give that row's `index` in its place."""
    found = {}
    for _, values in read_records(file, source.columns):
        with suppress(DataError):  # It is reported when the record itself is read.
            record = Record(values, source.columns)
            images = [embedded_or_named(name) for name in as_texts(record.get("image"))]
            if images and all(isinstance(image, bytes) for image in images):
                found[as_id(record.get("index"))] = [source.image(image, file) for image in images]
    return found


def _by_id(source: Source, file: str, image_id: str) -> ImageRef:
    """COCO names its files by id, in one of two ways; TextVQA uses the id as it is."""
    names = [image_id if is_image(image_id) else f"{image_id}.jpg"]
    if image_id.isdecimal():
        padded = f"{image_id.zfill(12)}.jpg"
        names += [padded, *(f"COCO_{split}_{padded}" for split in ("train2014", "val2014", "test2015"))]
    roots = source.roots(file, "train_images", "train_val_images")
    return source.finder.find(next((name for name in names if source.finder.look(name, roots)), names[0]), roots)


def has_numbered_tags(texts: Sequence[str]) -> bool:
    return any(map(_NUMBERED_TAG.search, texts))


def place_numbered(texts: Sequence[str], images: Sequence[ImageRef]) -> tuple[list[str], list[ImageRef]]:
    """The texts with `<image>` at the first mention of each image, and the images in the order of those markers.

    Tags count from 1, or from 0 where one is 0. A later mention becomes the words "image N". Images that no tag
    mentions go before the first text. With one image and several tags, as where a problem's figures are saved as
    one picture, the image stands at the first tag and the others go.
    """
    numbers = [int(number) for text in texts for number in _NUMBERED_TAG.findall(text)]
    first = min(1, *numbers)
    if any("<image>" in text for text in texts):
        raise DataError("the text has both `<image>` and numbered image tags. Use one kind.")
    if not images or (len(images) > 1 and max(numbers) - first >= len(images)):
        raise DataError(f"the text names image {max(numbers)}, and the record has {len(images)} images.")
    unmentioned = [index for index in range(len(images)) if len(images) > 1 and index + first not in numbers]
    placed = list(unmentioned)

    def marker(tag: re.Match[str]) -> str:
        index = int(tag[1]) - first if len(images) > 1 else 0
        if index in placed:
            return f"image {placed.index(index) + 1}" if len(images) > 1 else ""
        placed.append(index)
        return "<image>"

    marked = [_NUMBERED_TAG.sub(marker, text) for text in texts]
    marked[0] = "<image>" * len(unmentioned) + marked[0]
    return marked, [images[index] for index in placed]

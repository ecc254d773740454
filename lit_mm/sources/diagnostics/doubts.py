"""Signs that a sample's label is not what its dataset meant. Every sample is looked at as it is indexed."""

import json
import math
import re
from collections.abc import Iterator

from lit_mm.samples import Object, Sample
from lit_mm.sources import storage
from lit_mm.sources.headers import upright_size
from lit_mm.sources.images import is_image
from lit_mm.sources.parsing.records import parsed_text
from lit_mm.sources.source import Source

_TAG = re.compile(r"<\|?([A-Za-z][A-Za-z_-]{1,24}?)[ _-]?(\d{0,3})\|?>")
_PLACEHOLDERS = {
    *("bbox", "ref-object", "ref_object", "boxes", "points", "ph_st", "ph_ed", "expr", "objs", "region", "audio"),
    *("box", "bbox_location", "box_location", "region_fea", "region_feature"),
    *("image_placeholder", "imagehere", "video_placeholder", "audio_placeholder", "and", "or"),
}
_NUMBERED = ("image", "img", "picture", "video", "mask")
_REGION_PAIR = "<mask><pos>"
"""Osprey's. Either tag alone has other uses."""
_OTHER_MARKER = re.compile(
    r"(?:<\|?(?:vision_(?:start|end)|(?:image|video|media)_(?:pad|token|soft_token)|(?:start|begin|end)_of_image"
    r"|img_context|image|video)\|?>|\[(?-i:IMG)\])+",
    re.IGNORECASE,
)
_WRAPPED_MARKER = re.compile(r"<image>(?:\./)?(</image>)")
"""MiniCPM's."""
_MARKDOWN_IMAGE = re.compile(r"!\[[^\]\n]{0,200}\]\(([^()\s]{1,2000})[^()\n]{0,200}\)")
_MARKDOWN = "![]()"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_TWO_NUMBERS = re.compile(r"\d\.?[\s,;|]+[-+]?\.?\d")
_XML = re.compile(r"(<\?xml.*?>\s*)?<(\w+)[ >].*</\2>", re.DOTALL)
_COORDINATE_KEYS = re.compile(
    r'"(x_?min|x1|bndbox|bbox|points|polygon|vertices|coordinates|segmentation)": [\[{\d-]', re.I
)
_BOX_KEYS = [
    re.compile(rf'"({names})": "?-?\d', re.I)
    for names in ("left|x0?|cx|x_?center|center_?x", "top|y0?|cy|y_?center|center_?y", "w|width|right")
]
"""Each of these has other uses, but not all three."""
_NUMBER_LIST = re.compile(r"\[(\[?-?[\d.]+\]?, ){3}")
_LOOKED_AT = 4096
"""The characters of a text that are enough to tell."""

REFUSED_SHARE = 0.01
"""Below this share of the samples, a sign is taken for a few odd records, and only named."""
OUTSIDE = "boxes wholly outside their image are left out"


def quotes_the_record(sign: str) -> bool:
    """Whether the sign is a tag or a field's name. Naming the format or the task does not say what those mean."""
    return sign.startswith(("<", "[", "![", "`"))


def look_at(sample: Sample, source: Source, where: str) -> None:
    """Count the sample's boxes that no answer can hold, and the signs that it is misread. `where` is its place."""
    for item in _stray_objects(sample):
        source.leave_out(OUTSIDE, f"{where}, {item.category or 'a box'} at {list(item.box or ())}")
    for sign, cause in doubts_about(sample, source):
        source.doubt(sign, cause, where=where)


def doubts_about(sample: Sample, source: Source) -> Iterator[tuple[str, str]]:
    """For each sign: a short name for it, and the cause with the fix."""
    found = {tag: cause for tag, cause in _stray_tags(sample, source) if not source.ignored.covers(tag)}
    for tag, cause in found.items():
        yield tag, f"{cause} If it is meant as text, set `ignore: {list(found)}`."
    for caption in sample.captions:
        if kind := _not_prose(caption):
            yield (
                kind,
                f"its caption is {kind}, which is more likely an annotation of another kind: {caption[:60]!r}. "
                "If it is meant as a caption, set `task: caption` or name the `format`.",
            )
            break
    if sample.document and _holds_coordinates(sample.document):
        yield (
            "coordinates in JSON",
            f"its JSON holds coordinates, which would be trained on as text: {sample.document[:60]!r}. "
            "If the JSON is meant as the answer, set `task: extract` or name the `format`.",
        )


def _holds_coordinates(text: str) -> bool:
    return bool(_COORDINATE_KEYS.search(text) or _NUMBER_LIST.search(text)) or all(k.search(text) for k in _BOX_KEYS)


def _stray_tags(sample: Sample, source: Source) -> Iterator[tuple[str, str]]:
    for tag in _placeholders(sample, source):
        yield tag, f"the placeholder {tag} would be trained on as text, as nothing that was read fills it."
    asked = "\n".join([*(turn.text for turn in sample.turns if turn.role == "user"), sample.question or ""]).strip()
    for tag in _other_markers(asked, len(sample.images)):
        yield tag, f"{tag} is part of another model's marker, and would stay as text. Write only <image> or <video>."
    if not sample.images and (link := _MARKDOWN_IMAGE.search(asked)) and is_image(link[1]):
        yield _MARKDOWN, f"the image in {link[0][:80]} would not be shown. Write it as <img>{link[1][:80]}</img>."


def _other_markers(asked: str, images: int) -> list[str]:
    """Those that stand in place of ours. One inside a sentence, or beside ours, is what the sentence speaks of."""
    if "<" not in asked and "[IMG]" not in asked:
        return []
    if "<image>" in asked or "<video>" in asked:
        return _WRAPPED_MARKER.findall(asked)
    tags = _OTHER_MARKER.findall(asked)
    lines = [line.strip() for line in asked.splitlines()]
    at_edge = any(line.startswith(tag) or line.endswith(tag) for tag in set(tags) for line in lines)
    return tags if at_edge or len(tags) == images > 1 else []


def _placeholders(sample: Sample, source: Source) -> list[str]:
    """Tags that other tools fill in: known ones, and any that is named after a field which no reader used."""
    texts = [turn.text for turn in (*sample.turns, *sample.rejected)]
    texts += [sample.question or "", *(answer.text for answer in sample.answers), *sample.options]
    text = "\n".join(texts)
    if "<" not in text:
        return []
    filled = {"boxes", "points"} if sample.objects or sample.points else set()
    unused = {part.casefold() for path in source.unused.counts for part in path.split(".")}
    found = [_REGION_PAIR] if _REGION_PAIR in text else []
    text = text.replace(_REGION_PAIR, "")
    for tag, name, number in dict.fromkeys((tag[0], tag[1].casefold(), tag[2]) for tag in _TAG.finditer(text)):
        if name in filled or f"</{name}>" in text or tag in ("<image>", "<video>"):
            continue
        known = name in _PLACEHOLDERS or (name in _NUMBERED and bool(number))
        named_after_field = not unused.isdisjoint((name, name + number, f"{name}s", f"{name}es"))
        if known or named_after_field:
            found.append(tag)
    return found


def _not_prose(text: str) -> str | None:
    if text[:1] in "[{" and len(text) < _LOOKED_AT * 256 and _is_structure(parsed_text(text)):
        return "JSON"
    if text[:1] == "<" and _XML.fullmatch(text[:_LOOKED_AT].strip()):
        return "XML"
    if not _TWO_NUMBERS.search(text, 0, _LOOKED_AT):
        return None
    rows = [line.strip() for line in text[:_LOOKED_AT].splitlines()[:8] if line.strip()]
    numeric = sum(_is_row_of_numbers(row, alone=len(rows) == 1) for row in rows)
    return "rows of numbers" if numeric and numeric >= len(rows) / 2 else None


def _is_row_of_numbers(row: str, alone: bool) -> bool:
    """Mostly numbers, a box with a name of a few words, or, among other rows, a point."""
    are_numbers = [_NUMBER.fullmatch(word) is not None for word in re.split(r"[\s,;|]+", row)]
    count = sum(are_numbers)
    if count < 4:
        return not alone and count == len(are_numbers) > 1
    named_box = len(are_numbers) - count <= 4 and ", " not in row and (all(are_numbers[:4]) or all(are_numbers[-4:]))
    return named_box or count >= 0.6 * len(are_numbers)


def _is_structure(value: object) -> bool:
    """`[1]` and `[]` may be a footnote or a note in brackets."""
    return isinstance(value, dict | list) and len(json.dumps(value, default=str)) > 6


def _stray_objects(sample: Sample) -> list[Object]:
    """Those whose boxes lie wholly outside the image."""
    placed = [(item, item.box) for item in sample.objects if item.box]
    if not placed or not sample.images:
        return []
    image = sample.image
    is_far = image.width is None and (image.span or storage.is_remote(image.path))  # A request each would be too slow.
    width, height = (None if is_far else upright_size(image)) or (math.inf, math.inf)
    return [item for item, (x0, y0, x1, y1) in placed if x1 <= 0 or y1 <= 0 or x0 >= width or y0 >= height]

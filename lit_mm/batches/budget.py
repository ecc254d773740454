"""How many tokens a sample's images may take. Their sizes follow from that, and never from the sample's text."""

from dataclasses import dataclass, field

from lit_mm.families.family import Family

_IMAGES_SHARE = 3 / 4
"""Of `max_length`: the most that images take by default."""


@dataclass(frozen=True)
class ImageBudget:
    """The images, clips and frames of a sample share `tokens` equally. Each also keeps within `max_tiles`."""

    family: Family
    tokens: int
    max_tiles: int | None = None
    _caps: dict[float, int | None] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(cls, family: Family, max_length: int | None, tokens: int | None, max_tiles: int | None) -> "ImageBudget":
        """From the options `max_length`, `image_tokens` and `max_tiles`."""
        room = max(1, int(_IMAGES_SHARE * (max_length or family.max_length)))
        return cls(family, tokens or min(room, family.image_tokens or room), max_tiles)

    def cap(self, sharing: float = 1) -> int | None:
        """The `max_tiles` of each of so many images."""
        if sharing not in self._caps:
            self._caps[sharing] = self.family.cap_within(self.tokens / sharing, self.max_tiles)
        return self._caps[sharing]

    def most_frames(self, sharing: int, tokens_per_frame: float) -> int:
        """How many frames one of so many clips has room for."""
        return max(1, int(self.tokens / sharing / tokens_per_frame))

"""The producer of episodes: it has one chosen, and makes its images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from lit_mm.batches.cards import Card, Figure
from lit_mm.batches.episodes.batch import Episode, EpisodeBatch
from lit_mm.batches.episodes.drawn import DrawnEpisodes
from lit_mm.batches.episodes.examples import Choice, FixedEpisodes, Way
from lit_mm.batches.producer import Bundles, EntrySetup, Producer, Visit
from lit_mm.errors import BadSample, ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.results import Skipped
from lit_mm.runtime.seeding import generator, stable_hash
from lit_mm.sources.headers import measure
from lit_mm.sources.images import check_one_page
from lit_mm.tasks.tensor_episodes import TensorEpisodes
from lit_mm.vision import rendering
from lit_mm.vision.decoding import Decoded, Pixels
from lit_mm.vision.geometry import View, object_view
from lit_mm.vision.image_cache import ImageCache, cached_crop

_TURNS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
_ON_A_CARD = 64
"""The side of each image, in pixels."""


class EpisodeProducer(Producer[Visit, Episode, EpisodeBatch]):
    """An episode follows from its visit alone and takes one row, so there is nothing to plan."""

    refused_keys = ("max_tiles", "max_new_tokens", "generation", "template", "report_by")

    def __init__(self, setup: EntrySetup, chat_format: Callable[[], ChatFormat]) -> None:
        super().__init__(setup, chat_format)
        self.task: TensorEpisodes = setup.task
        self._episodes = FixedEpisodes(setup) if "episode" in setup.provides else DrawnEpisodes(setup)
        self.shape = ways, shots, queries = self._episodes.shape
        self._canvas, self._fill = (self.task.size, self.task.size), (self.task.fill,) * 3
        self._cache = ImageCache(self._episodes.instances, self._canvas, self.task.cache_mb << 20)
        # A random flip would turn one class into another.
        self._whole = View.of(self._canvas, self._canvas, may_flip=not self.task.mirrored)
        rows = np.unique(setup.pool.row[self._episodes.instances])
        self.bundles = Bundles(self._episodes.names, rows, ways * shots + queries, self._description())

    def _description(self) -> str:
        (ways, shots, queries), pool, instances = self.shape, self.setup.pool, self._episodes.instances
        categories = sorted(pool.index.summary.categories[number] for number in np.unique(pool.category[instances]))
        options = (
            f"{name}={getattr(self.task, name)}" for name in ("within", "turned", "mirrored", "crop", "min_side")
        )
        return (
            f"{len(self._episodes.names)} episodes of {ways} ways, {shots} shots and {queries} queries, from "
            f"{len(categories)} categories with the fingerprint {stable_hash(*categories):016x} ({', '.join(options)})"
        )

    def check_mix(self, first: "EpisodeProducer") -> None:
        if (self.shape, self.task.size, self.task.grey) != (first.shape, first.task.size, first.task.grey):
            raise ConfigError("episodes entries share batches, so give them one n_way, k_shot, n_query, size and grey.")

    def plan(self, visit: Visit) -> Visit:
        return visit

    def render(self, visit: Visit) -> Episode:
        """A bad image gives way to another in a drawn episode, and makes a fixed episode bad."""
        bad: dict[int, Skipped] = {}
        while True:
            if isinstance(self._episodes, DrawnEpisodes):
                choice = self._episodes.choose(visit.seed, bad)
            elif bad:
                raise BadSample(next(iter(bad.values())).cause)
            else:
                choice = self._episodes.choices[visit.sample.key]
            instances, pictures = [example.instance for example in (*choice.support, *choice.query)], []
            for instance in instances:
                try:
                    pictures.append(self._cache.get(instance, self._picture))
                except BadSample as error:
                    bad[instance] = Skipped(self._key(instance), str(error))
            if len(pictures) == len(instances):
                return replace(self._episode(visit, choice, pictures), skipped=list(bad.values()))

    def _key(self, instance: int) -> str:
        pool = self.setup.pool
        return f"{pool.name}/{pool.index.key(int(pool.row[instance]))}"

    def _picture(self, instance: int) -> Pixels:
        """The example at the output's size, before any turn or augmentation."""
        pool, adjust = self.setup.pool, self.setup.adjust
        row = int(pool.row[instance])
        check_one_page(sample := measure(pool.index[row]))
        image, hidden = sample.image, adjust(sample).hidden if adjust else ()
        if self.task.crop and np.isfinite(pool.side[instance]):
            item = sample.objects[instance - pool.first[row]]
            return cached_crop(
                image, object_view(image.size, item, self._canvas, fit=self.task.fit), hidden, self._fill
            )
        view = View.of(image.size, self._canvas).fitted(self._canvas, self.task.fit)
        return rendering.render(rendering.load(image, view, hidden), view, self._fill)

    def _episode(self, visit: Visit, choice: Choice, pictures: Sequence[Pixels]) -> Episode:
        examples, rng = (*choice.support, *choice.query), generator(visit.seed, "augment")
        images = np.empty((len(examples), *self._canvas, 3), np.uint8)
        for number, (example, pixels) in enumerate(zip(examples, pictures, strict=True)):
            pixels = self._moved(_turned(pixels, choice.ways[example.label]), rng)
            images[number] = self.setup.augmentation.recolour(pixels, stable_hash(visit.seed, number))
        if self.task.grey:
            grey = cv2.cvtColor(images.reshape(-1, self.task.size, 3), cv2.COLOR_RGB2GRAY)
            images = np.asarray(grey, np.uint8).reshape(*images.shape[:3], 1)
        labels, keys = [example.label for example in examples], [self._key(example.instance) for example in examples]
        return Episode(visit.key, list(map(str, choice.ways)), images, labels, keys, len(choice.support))

    def _moved(self, pixels: Pixels, rng: Generator) -> Pixels:
        view = self.setup.augmentation.move(self._whole, rng)
        if view is self._whole:
            return pixels
        if view.size == self._canvas and len(self.setup.augmentation.geometry) == 1:
            return rendering.warp_whole(pixels, view, self._fill)  # Only a second step could uncover what one has cut.
        view = view.fitted(self._canvas, self.task.fit)
        return rendering.render(Decoded(pixels, self._whole.matrix), view, self._fill)

    def filler(self) -> Episode:
        ways, shots, queries = self.shape
        labels = [number // shots for number in range(ways * shots)] + [0] * queries
        images = np.zeros((len(labels), *self._canvas, 1 if self.task.grey else 3), np.uint8)
        return Episode("", [], images, labels, [], ways * shots)

    def collate(self, rows: Sequence[Sequence[Episode]], skipped: Sequence[Skipped], ranks: int) -> EpisodeBatch:
        return EpisodeBatch(rows, skipped)

    def cards(self, batch: EpisodeBatch) -> Iterator[Card]:
        """The support and the query are each one figure, with a column per way."""
        for row, (key, names) in enumerate(zip(batch.episodes, batch.categories, strict=True)):
            support = _sheet(batch.support[row], batch.support_labels[row], len(names))
            query = _sheet(batch.query[row], batch.query_labels[row], len(names))
            text = f"Support, then query. From left to right: {'; '.join(names)}"
            yield Card(key, self.setup.task_name, [Figure.of(support), Figure.of(query)], [(text, False)])


def _turned(pixels: Pixels, way: Way) -> Pixels:
    turned = cv2.rotate(pixels, _TURNS[way.quarters]) if way.quarters else pixels
    return np.asarray(cv2.flip(turned, 1) if way.mirrored else turned, np.uint8)


def _sheet(images: Tensor, labels: Tensor, ways: int) -> Pixels:
    shown = torch.nn.functional.interpolate(images, (_ON_A_CARD, _ON_A_CARD), mode="area").expand(-1, 3, -1, -1)
    columns = [shown[labels == way].permute(0, 2, 3, 1).flatten(0, 1) for way in range(ways)]
    sheet = torch.nn.utils.rnn.pad_sequence(columns).flatten(1, 2)
    return (sheet * 255).round().byte().numpy()

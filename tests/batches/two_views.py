"""A whole kind of batch in one file: two augmented views of each image, as contrastive learning takes them."""

import numpy as np
import torch

from lit_mm.batches.producer import AnyBatch, Producer
from lit_mm.runtime.seeding import generator
from lit_mm.vision import rendering
from lit_mm.vision.geometry import View

SIZE = 16, 16


class TwoViews:
    """The task."""

    batch_kind = "two_views"
    augment = "objects"


class ViewBatch(AnyBatch):
    def __init__(self, rows, skipped):
        self.keys = [[key for key, _ in row if key] for row in rows]
        self.views = torch.from_numpy(np.array([views for row in rows for _, views in row]))
        self.weight, self.skipped = int(any(self.keys)), skipped


class TwoViewsProducer(Producer):
    def plan(self, visit):
        whole = View.of(visit.sample.image.size, SIZE)
        views = [self.setup.augmentation.move(whole, generator(visit.seed, number)) for number in range(2)]
        return visit, [view.fitted(SIZE, "stretch") for view in views]

    def render(self, plan):
        visit, views = plan
        return visit.key, [rendering.render(rendering.load(visit.sample.image, v), v, (0, 0, 0)) for v in views]

    def filler(self):
        return "", np.zeros((2, *SIZE, 3), np.uint8)

    def collate(self, rows, skipped, ranks):
        return ViewBatch(rows, skipped)

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection

from lit_mm.metrics.boxes import IouAccuracy, MeanAveragePrecision
from lit_mm.results import Prediction, Target
from lit_mm.samples import Object, hull


def turned(x, y, width, height, angle):
    cos, sin = np.cos(angle), np.sin(angle)
    points = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2) @ [[cos, sin], [-sin, cos]]
    return points + np.array([x, y])


def ship(points, **more):
    quad = tuple(points.ravel().tolist())
    return Object("ship", hull(quad), quad, **more)


def qhulls_iou(first, second):
    planes = np.vstack([ConvexHull(first).equations, ConvexHull(second).equations])
    widest = linprog([0, 0, -1], np.c_[planes[:, :2], np.ones(8)], -planes[:, 2], bounds=(None, None)).x
    shared = ConvexHull(HalfspaceIntersection(planes, widest[:2]).intersections).volume if widest[2] > 1e-6 else 0
    return shared / (ConvexHull(first).volume + ConvexHull(second).volume - shared)


def scored(metric, said, true, oriented=True):
    metric.update([Prediction("", tuple(said))], [Target("e/1", objects=tuple(true), oriented=oriented)])
    return metric.compute()


def test_oriented_scores_follow_the_overlap_that_qhull_finds():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(80):
        shape = rng.uniform([0, 0, 5, 5, 0], [4000, 4000, 90, 30, 7])
        true, said = turned(*shape), turned(*shape + rng.normal(size=5) * (3, 3, 3, 3, 0.2) * rng.choice([0, 0.2, 1]))
        iou, pair = qhulls_iou(true, said), ([ship(rng.permutation(said))], [ship(true)])
        passed = np.mean(iou >= np.linspace(0.5, 0.95, 10))
        assert scored(MeanAveragePrecision(), *pair)["map"] == pytest.approx(passed)
        assert scored(IouAccuracy(0.7), *pair) == (iou >= 0.7)
        seen.add(passed)
    assert len(seen) > 8


def test_crossing_boxes_match_only_where_the_answer_is_upright():
    pair = [ship(turned(50, 50, 80, 8, np.pi / 4))], [ship(turned(50, 50, 80, 8, -np.pi / 4))]
    assert scored(MeanAveragePrecision(), *pair)["map_50"] == 0
    assert scored(MeanAveragePrecision(), *pair, oriented=False)["map"] == pytest.approx(1)


def test_an_oriented_crowd_excuses_only_what_lies_in_it_and_a_flat_box_matches_nothing():
    true = [ship(turned(50, 50, 80, 20, np.pi / 4), crowd=True), ship(turned(200, 50, 20, 8, 1))]
    inside, beside, flat = turned(60, 60, 8, 4, 0), turned(70, 30, 8, 4, 0), turned(200, 50, 20, 0, 1)
    scores = [scored(MeanAveragePrecision(), [ship(first), true[1]], true)["map"] for first in (inside, beside, flat)]
    assert scores == pytest.approx([1, 0.5, 0.5])

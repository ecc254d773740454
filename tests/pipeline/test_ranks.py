from collections import defaultdict

import pytest
import torch

from tests.support import captions, chat, jsonl, warm_python, write_json

pytestmark = pytest.mark.slow


def run(folder, *jobs):
    warm_python("-m", "tests.pipeline.stock_runs", write_json(folder / "jobs.json", list(jobs)), cwd=folder)


def job(name, data, ranks, rows, steps, accumulation=1, workers=0, **more):
    trainer = {"devices": ranks, "accumulate_grad_batches": accumulation, "max_steps": steps}
    return {"name": name, "data": {**data, "batch_size": rows, "num_workers": workers}, "trainer": trainer, **more}


def seen(folder):
    """Per step: its rows, and the sum of their pixels, which tells augmentations apart."""
    steps = defaultdict(lambda: ([], 0))
    for step, rows, pixels in (line for file in folder.glob("seen*") for line in jsonl(file)):
        steps[step] = sorted(steps[step][0] + rows), steps[step][1] + pixels
    return dict(steps)


def distance(first, second):
    ours, theirs = (torch.load(folder / "weights.pt") for folder in (first, second))
    return max(float((ours[name] - theirs[name]).abs().max()) for name in ours)


def spoil(folder, truncated, empty, missing):
    images = [folder / f"captions/captions{number}.png" for number in (truncated, empty, missing)]
    images[0].write_bytes(images[0].read_bytes()[:-200])
    images[1].write_bytes(b"")
    images[2].unlink()


@pytest.mark.parametrize("packing", [False, True])
def test_one_rank_two_ranks_and_accumulation_reach_the_same_weights(tmp_path, packing):
    text = write_json(tmp_path / "text.json", [chat("Hi", "yes" + " no" * 10 * n, id=n) for n in range(4)])
    data = {"train": {"a": captions(tmp_path, 9), "t": {"path": str(text)}}, "packing": packing, "max_length": 96}
    run(
        tmp_path,
        job("one", data, 1, 4, 5),
        job("two", data, 2, 2, 5),
        job("summed", data, 2, 1, 5, 2),
        job("short", data, 1, 4, 4),
    )
    for other in ("two", "summed"):
        assert seen(tmp_path / other) == seen(tmp_path / "one")
        print(other, distance(tmp_path / "one", tmp_path / other))
        assert distance(tmp_path / "one", tmp_path / other) < 1e-5
    assert distance(tmp_path / "one", tmp_path / "short") > 1e-3


@pytest.mark.parametrize("packing", [False, True])
def test_a_killed_run_resumes_exactly_on_any_number_of_ranks(tmp_path, packing):
    train = {"a": {**captions(tmp_path, 30), "augment": True}}
    spoil(tmp_path, 3, 4, 5)
    data = {"train": train, "packing": packing, "max_length": 96, "steps_per_epoch": 4, "error_budget": 0.1}
    resumed = {"same": (2, 2, 1, 6), "fewer": (1, 4, 3, 6), "more": (4, 1, 0, 6), "boundary": (2, 2, 0, 4)}
    run(
        tmp_path,
        job("whole", data, 2, 2, 13),
        job("killed", data, 2, 2, 13, workers=2, kill_at=7),
        *(
            job(name, data, ranks, rows, 13, workers=workers, ckpt=f"killed/{step}.ckpt")
            for name, (ranks, rows, workers, step) in resumed.items()
        ),
    )
    whole = seen(tmp_path / "whole")
    assert sorted(whole) == list(range(13))
    for name, (ranks, *_, step) in resumed.items():
        assert seen(tmp_path / name) == {number: whole[number] for number in range(step, 13)}, name
        assert distance(tmp_path / "whole", tmp_path / name) <= (0 if ranks == 2 else 1e-4), name


def test_two_ranks_list_exactly_the_bad_half_percent_and_resume_past_it(tmp_path):
    data = {"train": {"a": captions(tmp_path, 600)}}
    spoil(tmp_path, 30, 300, 599)
    run(tmp_path, job("whole", data, 2, 30, 10, workers=1), job("resumed", data, 2, 30, 10, ckpt="whole/3.ckpt"))
    assert sorted(line["key"] for line in jsonl(tmp_path / "whole/skipped.jsonl")) == ["a/30", "a/300", "a/599"]
    assert distance(tmp_path / "whole", tmp_path / "resumed") == 0

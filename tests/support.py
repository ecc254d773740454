"""Small datasets and shortcuts that many tests use."""

import contextlib
import io
import json
import os
import subprocess
import sys
import zlib
from itertools import groupby, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.warm import warm_starts

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("LIT_MM_TEST_DATA", ROOT.parent / "shared" / "data"))
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def unavailable(reason):
    (pytest.fail if os.environ.get("LIT_MM_REQUIRE_ALL") else pytest.skip)(reason)


def from_hub(kind, name, **options):
    import transformers

    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        unavailable(f"{name} cannot be fetched: {str(error)[:100]}")


def picture(path, size=(40, 30), seed=0):
    """A smooth image that differs for each seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "\n".join(map(json.dumps, content)) + "\n" if path.suffix == ".jsonl" else json.dumps(content)
    path.write_text(lines, encoding="utf-8")
    return path


def chat(*texts, **fields):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return {"conversations": turns, **fields}


def captions(folder, count, name="captions"):
    """An entry of `count` images with keys "0", "1", ... and captions of many lengths. Each name has its own."""
    first_seed = 0 if name == "captions" else zlib.crc32(name.encode())
    records = [
        {
            "id": n,
            "image": picture(folder / name / f"{name}{n}.png", seed=first_seed + n).name,
            "caption": "a red" + " box" * (n * 7 % 23),
        }
        for n in range(count)
    ]
    return {"path": str(write_json(folder / name / "captions.jsonl", records))}


def module(**options):
    """A DataModule that is set up, for the tiny model and without workers unless told otherwise."""
    from lit_mm import MultimodalDataModule

    data = MultimodalDataModule(**{"processor": "tiny", "num_workers": 0, **options})
    data.prepare_data()
    data.setup("fit")
    return data


def batches(data, count):
    """The next training batches, across epochs."""
    loader = data.train_dataloader()
    return list(islice((batch for _ in range(count) for batch in loader), count))


def keys_of(found):
    return [key for batch in found for row in batch.keys for key in row]


def supervised(tokenizer, labels):
    """The text of each run of labels."""
    runs = groupby(labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run), clean_up_tokenization_spaces=False) for counted, run in runs if counted]


def assert_same_batches(first, second):
    import torch

    assert len(first) == len(second) > 0
    for ours, theirs in zip(first, second, strict=True):
        assert ours.keys == theirs.keys
        for name in ("input_ids", "labels", "position_ids", "images"):
            assert torch.equal(getattr(ours, name), getattr(theirs, name)), name


# Hydra composes each config once more than a run needs, only to read `hydra.mode`, which none of our configs sets.
# That is a quarter of a tiny run's time. Commands in a process of their own still take that step.
@mock.patch("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)
def command(*arguments):
    """What `lit-mm ARGUMENTS` prints, run in this process."""
    from lit_mm.cli import main

    out = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with mock.patch.object(sys, "argv", ["lit-mm", *map(str, arguments)]), contextlib.redirect_stdout(out):
        main()
    return out.buffer.getvalue().decode()


@contextlib.contextmanager
def terminal():
    """Yields what is written to standard error, which meanwhile passes for a terminal."""
    with contextlib.redirect_stderr(screen := io.StringIO()), mock.patch.dict(os.environ, TERM="xterm"):
        screen.isatty = lambda: True
        yield screen


def dump(path, *options):
    return [json.loads(line) for line in command("dump", path, *options).splitlines()]


def refusal(capsys, *arguments):
    """The one line with which the command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    assert stop.value.code == 1 and len(lines) == 1, lines
    return lines[0]


def train(folder, *overrides):
    """Run `lit-mm train` in this process, and return its metrics."""
    command(
        "train",
        f"run_dir={folder}",
        "trainer.enable_progress_bar=false",
        "trainer.accelerator=cpu",
        "data.num_workers=0",
        *overrides,
    )
    return json.loads((folder / "metrics.json").read_text())


def on_ranks(*overrides):
    """Run `lit-mm train` from this process, with each rank in a process of its own that need not import torch again."""
    with warm_starts():
        command("train", *overrides)


def python(*arguments, timeout=400, check=True, **options):
    """Run Python in a process of its own."""
    options.setdefault("cwd", ROOT)
    options.setdefault("env", {**os.environ, "PYTHONPATH": str(ROOT)})
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def warm_python(*arguments, **options):
    """As `python`, in a process that has torch, Lightning and lit_mm imported already, as have those that it starts."""
    with warm_starts():
        return python(*arguments, **options)


def jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def coco(folder, images, name="instances", size=(64, 48), categories=None):
    """An entry for `images`: {id: [(category, [x0, y0, x1, y1], more...)]}. Each image differs from all others."""
    names = categories or sorted({item[0] for items in images.values() for item in items})
    annotations = [
        {
            "image_id": key,
            "category_id": names.index(category),
            "bbox": [x0, y0, x1 - x0, y1 - y0],
            **(more[0] if more else {}),
        }
        for key, items in images.items()
        for category, (x0, y0, x1, y1), *more in items
    ]
    for key in images:
        if not (folder / f"{name}{key}.png").exists():
            picture(folder / f"{name}{key}.png", size, [key, len(name), ord(name[0])])
    content = {
        "images": [{"id": key, "file_name": f"{name}{key}.png"} for key in images],
        "annotations": annotations,
        "categories": [{"id": number, "name": category} for number, category in enumerate(names)],
    }
    return {"path": str(write_json(folder / f"{name}.json", content))}


def answers(data, found):
    """Key, prompt and supervised text of each row."""
    for batch in found:
        for row, ((key,), (start,)) in enumerate(zip(batch.keys, batch.prompt_len, strict=True)):
            prompt = data.tokenizer.decode(batch.input_ids[row, :start])
            yield key, prompt, "".join(supervised(data.tokenizer, batch.labels[row]))


def perfect(data, batch):
    """The predictions of a model that gives the true answers."""
    import torch

    rows = [
        ids[start:length]
        for ids, (start,), (length,) in zip(batch.input_ids, batch.prompt_len, batch.lengths, strict=True)
    ]
    return data.decode(batch, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=batch.pad_id))


def painted(pixels):
    """The box around the red pixels of a (3, H, W) image, or None."""
    red = np.asarray((pixels[0].int() - pixels[1].int()) > 127)
    ys, xs = np.nonzero(red)
    return (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) if len(xs) else None


def planned(entry, number):
    return entry.producer.plan(entry.dataset.visit(number))


def rendered(entry, number):
    return entry.producer.render(planned(entry, number))


def assert_packing_changes_nothing(data, model):
    """Per-token losses and all gradients, for an entry's first four samples in two packed rows and in four."""
    import torch

    (entry,) = data.pipeline.entries["train"].values()
    samples, collate, results = [rendered(entry, number) for number in range(4)], entry.producer.collator, []
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for batch in (collate([[sample] for sample in samples]), collate([samples[:3], samples[3:]], packed=True)):
        output, (_, y, mask) = model(**batch.model_inputs()), batch.shifted()
        losses = torch.nn.functional.cross_entropy(output.logits[:, :-1][mask], y[mask], reduction="none")
        results.append((losses.detach(), torch.cat([g.flatten() for g in torch.autograd.grad(output.loss, weights)])))
    errors = [float((packed - plain).norm() / plain.norm()) for plain, packed in zip(*results, strict=True)]
    print("relative error of losses and of gradients:", errors)
    assert max(errors) < 1e-4


def free_port():
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    import time

    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def shard(path, members):
    import tarfile

    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            content, member = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path

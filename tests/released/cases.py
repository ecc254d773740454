"""The runs that are pinned, and what is observed of each.

write_fixtures.py stores these observations of each case's release, and the tests make them again. So this file uses
only what stays stable, and a case's settings never change: its checkpoint was trained with them.
"""

import gzip
import io
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import lightning as L
import torch
from PIL import Image
from torch import nn

from lit_mm import MultimodalDataModule, TokenWeightedLoss
from tests.support import QUIET, command, jsonl, module, train

FIXTURES = Path(__file__).parent / "fixtures"
ROOT = "/PLACEHOLDER"
"""Stands for the folder that holds `data`, `models` and `runs`, wherever a fixture or a setting has a path."""

FIRST, SECOND = "d81e934", "a67a8b7"
"""The commits that wrote checkpoints of version 1 and 2."""
STOP_STEP, LAST_STEP = 23, 28
"""With 5 steps to an epoch, a run stops in mid-epoch and its resume goes on into the next one."""
COMMON_DATA = {"batch_size": 2, "steps_per_epoch": 5, "max_length": 256}
TINY = {"image_size": 16, "patch_size": 8, "width": 8, "language_layers": 1, "lr": 0.05, "vision_lr": 0.005}


@dataclass(frozen=True)
class Case:
    data: dict
    """The DataModule's arguments, on top of `COMMON_DATA`."""
    model: dict = field(default_factory=lambda: TINY)
    overrides: tuple[str, ...] = ()
    export_options: tuple[str, ...] = ()
    commit: str = FIRST
    """Of the release that wrote its files."""


def entry(file, **keys):
    return {"path": f"{ROOT}/data/{file}", **keys}


def scored(file, **keys):
    return entry(file, **{"limit": 4, "max_new_tokens": 6, **keys})


def generic_family(name):
    """A model that has no family of its own in the release. Its vision tower trains too."""
    return Case(
        {
            "train": {"chats": entry("chats.json")},
            "test": {"questions": scored("questions.json")},
            "template": "chatml",
        },
        model={"name": f"{ROOT}/models/{name}", "lr": 0.05, "vision_lr": 0.005, "freeze": []},
        overrides=("model=llava",),
    )


EPISODES = {"name": "fewshot_classification", "n_way": 2}
WITHOUT_IDS = ("options", "flags")
CASES = {
    "grouped": Case(
        {
            "train": {
                "captions": entry("captions.jsonl", holdout=2, metrics=[], augment=True),
                "boxes": entry("instances.json", augment=True, repeat=0.5),
            },
            "test": {"captions": scored("captions.jsonl"), "boxes": scored("instances.json")},
            "group_by_length": True,
            "max_tiles": 2,
            "seed": 3,
        }
    ),
    "packed": Case(
        {
            "train": {"chats": entry("chats.json", weight=1), "questions": entry("questions.json", weight=3)},
            "val": {"questions": scored("questions.json", metrics=[])},
            "test": {"questions": scored("questions.json")},
            "packing": True,
            "max_length": 96,
            "max_tiles": 1,
        },
        overrides=("trainer.accumulate_grad_batches=2",),
    ),
    "fewshot": Case(
        {
            "train": {"shapes": entry("instances.json", task=EPISODES)},
            "test": {"shapes": scored("instances_test.json", task=EPISODES)},
            "fewshot": {
                "phase": "novel",
                "novel": ["cross", "ring"],
                "k_shot": 2,
                "unit": "instance",
                "balanced": True,
                "seed": 7,
            },
            "max_tiles": 1,
        }
    ),
    "lora": Case(
        {"train": {"questions": entry("questions.json")}, "test": {"questions": scored("questions.json")}},
        model={**TINY, "lora_rank": 2, "lora_dropout": 0.1, "freeze": ["vision"]},
    ),
    "video": Case({"train": {"clips": entry("clips.json", frames=3)}, "test": {"clips": scored("clips.json")}}),
    "llava_next": generic_family("llava_next"),
    "gemma3": generic_family("gemma3"),
    # Records without ids, whose `options`, `loss` and `weight` the release does not read. They are not grouped by
    # length, so their order does not depend on whether those fields are read.
    "unread_fields": Case(
        {
            "train": {"options": entry("options.json"), "flags": entry("flags.json")},
            "test": {"options": scored("options.json"), "flags": scored("flags.json")},
            "group_by_length": False,
            "max_tiles": 1,
        }
    ),
    "dotted_paths": Case(
        {
            "train": {
                "captions": entry(
                    "captions.jsonl",
                    format="lit_mm.sources.formats.captions.Captions",
                    task="lit_mm.tasks.caption.Caption",
                ),
                "boxes": entry(
                    "instances.json",
                    format="lit_mm.sources.formats.coco.Coco",
                    task={"_target_": "lit_mm.tasks.detection.Detection", "absent": 0.5},
                    augment={"geometry": [{"_target_": "lit_mm.vision.steps.Flip"}]},
                ),
            },
            "test": {
                "captions": scored(
                    "captions.jsonl", task="lit_mm.tasks.caption.Caption", metrics=["lit_mm.metrics.captions.RougeL"]
                )
            },
            "codec": {"_target_": "lit_mm.text.codecs.Plain", "decimals": 2},
            "max_tiles": 1,
        },
        model={**TINY, "kind": "lit_mm.models.recipes.Tiny"},
        export_options=("--trust",),
    ),
    # Its checkpoint leaves out the base's weights. Its records have no ids, and its exclude files name some of them.
    "lora_2": Case(
        {
            "train": {name: entry(f"{name}.json", exclude=f"{ROOT}/data/exclude/{name}.json") for name in WITHOUT_IDS},
            "test": {"options": scored("options.json", exclude=f"{ROOT}/data/exclude/options.json")},
            "template": "chatml",
        },
        model={"name": f"{ROOT}/models/llava_next", "lr": 0.05, "lora_rank": 2, "freeze": ["vision", "projector"]},
        overrides=("model=llava_next",),
        commit=SECOND,
    ),
    "packed_2": Case(
        {
            "train": {"chats": entry("chats.json"), "captions": entry("captions.jsonl", holdout=2, metrics=[])},
            "test": {"questions": scored("questions.json")},
            "packing": True,
            "max_length": 96,
            "max_tiles": 1,
        },
        overrides=("trainer.accumulate_grad_batches=2",),
        commit=SECOND,
    ),
    # All weights train, so the checkpoint stores the reference. Its image needs no resizing, which would vary by CPU.
    "dpo_2": Case(
        {
            "train": {"pairs": entry("pairs.jsonl", task="preference")},
            "test": {"pairs": scored("pairs.jsonl", task="preference")},
            "max_tiles": 1,
        },
        model={**TINY, "lr": 0.005},
        commit=SECOND,
    ),
    "fewshot_2": Case(
        {
            "train": {"shapes": entry("labels.csv", task=EPISODES)},
            "test": {"shapes": scored("labels_test.csv", task=EPISODES)},
            "fewshot": {"phase": "novel", "novel": ["cross", "ring"], "k_shot": 2, "seed": 7},
            "max_tiles": 1,
        },
        commit=SECOND,
    ),
}


def with_root(value, old, new):
    """`value` with `new` for `old` in all its strings. Containers change in place, so that they keep their types."""
    if isinstance(value, str):
        return value.replace(str(old), str(new))
    if isinstance(value, dict):
        for key in list(value):
            value[with_root(key, old, new)] = with_root(value.pop(key), old, new)
    elif isinstance(value, list):
        value[:] = [with_root(item, old, new) for item in value]
    return value


def located(settings, root):
    """A copy of plain settings, with `root` in place of the placeholder."""
    return with_root(json.loads(json.dumps(settings)), ROOT, root)


def copy_inputs(root):
    for folder in ("data", "models"):
        shutil.copytree(FIXTURES / folder, root / folder)
    return root


def last_checkpoint(name, root):
    return root / "runs" / name / "checkpoints" / "last.ckpt"


def unpack_checkpoint(name, root):
    """Put the case's checkpoint where its run left it, with real paths inside."""
    stored = io.BytesIO(gzip.decompress((FIXTURES / name / "last.ckpt.gz").read_bytes()))
    path = last_checkpoint(name, root)
    path.parent.mkdir(parents=True)
    torch.save(with_root(torch.load(stored, weights_only=True), ROOT, root), path)
    return path


def read_as_released():
    """The cases whose text and labels have not been corrected since the release."""
    return [name for name in CASES if name != "unread_fields"]


def recorded(name, observation):
    return json.loads((FIXTURES / name / f"{observation}.json").read_text(encoding="utf-8"))


def datamodule(name, root, **changes):
    case = CASES[name]
    processor = case.model.get("name", "tiny")
    return module(**located({**COMMON_DATA, **case.data, "processor": processor, **changes}, root))


def as_override(value):
    """Hydra's syntax is JSON without quotes around keys."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_override, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def command_line(name, root):
    """The overrides with which the case was trained."""
    case = CASES[name]
    groups = located({"data": {**COMMON_DATA, **case.data}, "model": case.model}, root)
    settings = [f"++{group}.{key}={as_override(value)}" for group in groups for key, value in groups[group].items()]
    return ["data=custom", *case.overrides, *settings, f"trainer.max_steps={LAST_STEP}"]


def described(batch):
    """A batch as plain values. Of its pixels only the means are kept, as libraries round them differently."""
    if hasattr(batch, "rejected"):
        return described(batch.chosen) | {"rejected_ids": batch.rejected.input_ids.tolist()}
    images = batch.images.float() if batch.images is not None else torch.zeros(0)
    tiles = images if images.ndim == 4 else images[None]
    return {
        "keys": [list(row) for row in batch.keys],
        **{name: getattr(batch, name).tolist() for name in ("input_ids", "labels", "position_ids")},
        "pixel_means": [round(float(tile.mean()), 2) for tile in tiles if tile.numel()],
    }


class KeyLog(L.Callback):
    """Collects the keys of training batches. The list is the class's, as the command line makes the instance."""

    keys: ClassVar[list] = []

    def on_train_start(self, trainer, pl_module):
        self.keys.clear()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.keys.append([list(row) for row in batch.keys])


def progress(start, end):
    """What training did between two checkpoints, with the keys that `KeyLog` saw on the way."""
    ended = {**start["state_dict"], **end["state_dict"]}  # What the base supplies is left out, and has not moved.
    # A key's bias has no true gradient, so Adam moves it by rounding errors alone.
    names = [name for name in start["state_dict"] if not name.endswith("k_proj.bias")]
    return {
        "keys": list(KeyLog.keys),
        "global_step": end["global_step"],
        "stream": json.loads(json.dumps(end["MultimodalDataModule"]["stream"])),
        "distances": {name: float((ended[name] - start["state_dict"][name]).norm()) for name in names},
    }


def resume(name, root):
    path = unpack_checkpoint(name, root)
    start = torch.load(path, weights_only=True)
    logging_keys = f"+trainer.callbacks=[{{_target_:{__name__}.KeyLog}}]"
    metrics = train(root / "runs" / name, *command_line(name, root), f"ckpt={path}", logging_keys)
    return {**progress(start, torch.load(path, weights_only=True)), "loss": metrics["train/loss"]}


def score(name, root):
    """`mode=test` is given the test entries, and the classes that it asks to be named again. All else is stored."""
    case, folder = CASES[name], root / "tested"
    given = {"data.test": case.data["test"], "data.codec": case.data.get("codec"), "model.kind": case.model.get("kind")}
    overrides = [f"++{key}={as_override(value)}" for key, value in located(given, root).items() if value]
    scores = train(folder, "mode=test", f"ckpt={unpack_checkpoint(name, root)}", "data=custom", *overrides)
    predictions = {entry: jsonl(folder / "predictions" / f"{entry}.jsonl") for entry in case.data["test"]}
    return {"scores": scores, "predictions": with_root(predictions, root, ROOT)}


def export(name, root):
    """What plain transformers makes of one chat with the exported folder: its tokens, and some of the last logits."""
    from transformers import AutoModelForImageTextToText, AutoProcessor

    folder = root / "exported"
    command("export", unpack_checkpoint(name, root), folder, "--replay", 0, *CASES[name].export_options)
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}
    text = processor.apply_chat_template([question], add_generation_prompt=True)
    with Image.open(root / "data" / "square.png") as image:
        inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits[0, -1, ::8]
    return {"input_ids": inputs["input_ids"][0].tolist(), "logits": [round(value, 5) for value in logits.tolist()]}


class Bigrams(L.LightningModule):
    """A user's own module, which knows nothing of `lit-mm train`."""

    def __init__(self, vocabulary):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(vocabulary, 2), nn.Linear(2, vocabulary))

    def training_step(self, batch):
        x, y, mask = batch.shifted()
        loss = nn.functional.cross_entropy(self.net(x)[mask], y[mask])
        self.last_loss = float(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def fit_own_module(root, steps, resume_from=None):
    """Train `Bigrams` on the packed case's data with a stock Trainer, whose own callback saves the last step."""
    settings = {name: value for name, value in CASES["packed"].data.items() if name not in ("val", "test")}
    data = MultimodalDataModule(**located({**COMMON_DATA, **settings}, root), processor="tiny", num_workers=0)
    model, folder = Bigrams(len(data.tokenizer)), last_checkpoint("own_module", root).parent
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "last", every_n_train_steps=1, enable_version_counter=False)
    callbacks = [TokenWeightedLoss(), KeyLog(), saving]
    options = {**QUIET, "enable_checkpointing": True, "default_root_dir": folder.parent}
    L.Trainer(max_steps=steps, callbacks=callbacks, **options).fit(model, data, ckpt_path=resume_from)
    return model


def resume_own_module(root):
    path = unpack_checkpoint("own_module", root)
    start = torch.load(path, weights_only=True)
    model = fit_own_module(root, LAST_STEP, path)
    return {**progress(start, torch.load(path, weights_only=True)), "loss": model.last_loss}

"""The DataModule's arguments: as a type checker, LightningCLI and a checkpoint see them."""

import inspect
import re
import typing
from dataclasses import asdict

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lit_mm import Entry, FewShot, ModelSpec, MultimodalDataModule, Pipeline
from lit_mm.errors import ConfigError
from lit_mm.pipeline.options import Options
from lit_mm.tasks import Caption
from tests.support import QUIET, assert_same_batches, batches, captions, coco, module, python, train
from tests.test_datamodule import Plain

pytestmark = pytest.mark.filterwarnings("ignore:.*has only")
BOXES = {key: [("cat", [0, 0, 20, 20]), ("dog", [30, 0, 50, 20])] for key in range(6)}


@pytest.mark.parametrize("kind", [MultimodalDataModule, Pipeline])
def test_every_option_is_a_keyword_with_a_type_a_default_and_a_sentence(kind):
    parameters = inspect.signature(kind).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    assert defaults == {
        **dict.fromkeys(["train", "val", "test", "predict", "processor", "model_config", "fewshot"]),
        **asdict(Options()),
    }
    unwrapped = inspect.getdoc(kind.__init__).replace("\n" + " " * 8, " ")
    assert re.findall(r"^ {4}(\w+): .*\.$", unwrapped, re.MULTILINE) == list(parameters)
    types = typing.get_type_hints(kind.__init__)
    assert set(types) == {*parameters, "return"} and typing.Any not in types.values()
    assert {name: types[name] for name in asdict(Options())} == typing.get_type_hints(Options)


MISTAKES = """
from lit_mm import Entry, FewShot, MultimodalDataModule, Pipeline
dm = MultimodalDataModule(train={"a": Entry("a.json", weight=1), "b": {"path": "b.json"}, "c": "c.json"}, batch_size=3)
MultimodalDataModule(fewshot=FewShot(novel=["cat"], phase="novel"), processor="tiny", codec={"name": "bins"})
next(iter(dm.train_dataloader())).model_inputs()
MultimodalDataModule(batch_sise=3)  # wrong
MultimodalDataModule(batch_size="3")  # wrong
MultimodalDataModule(on_error="ignore")  # wrong
Pipeline(max_lenght=3)  # wrong
Entry("a.json", wieght=1)  # wrong
FewShot(novel=["cat"], k_shots=1)  # wrong
FewShot(novel=["cat"], phase="new")  # wrong
next(iter(dm.val_dataloader()[0])).input_idz  # wrong
dm.generation_options("a")["max_tokens"]  # wrong
dm.tokenizer.get_vocab(3)  # wrong
from lit_mm import MultiModalDataModule  # wrong
"""


@pytest.mark.slow
def test_mypy_rejects_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "mine.py").write_text(MISTAKES)
    shown = python("-m", "mypy", tmp_path / "mine.py", check=False).stdout
    rejected = {int(number) for number in re.findall(r"mine\.py:(\d+): error", shown)}
    assert rejected == {number for number, line in enumerate(MISTAKES.split("\n"), 1) if "# wrong" in line}, shown


def test_typed_settings_give_the_batches_of_plain_dicts(tmp_path):
    path = coco(tmp_path, BOXES)["path"]
    shots = {"novel": ["dog"], "phase": "novel", "k_shot": 2}
    plain = {"path": "nowhere", "augment": True, "named": 1.0, "phases": {"novel": {"path": path}}}
    typed = Entry("nowhere", augment=True, task_options={"named": 1.0}, phases={"novel": {"path": path}})
    assert_same_batches(
        batches(module(train={"a": typed}, fewshot=FewShot(**shots)), 3),
        batches(module(train={"a": plain}, fewshot=shots), 3),
    )


def test_a_typed_entry_is_checked_as_a_dict_is(tmp_path):
    with pytest.raises(ConfigError, match=r"val\.a: `weight` belongs on train entries only"):
        MultimodalDataModule(val={"a": Entry("a.json", weight=1)})
    with pytest.raises(ConfigError, match=r"train\.a: unknown key 'split_line'\. Did you mean 'split_lines'"):
        MultimodalDataModule(train={"a": Entry("a.json", task="caption", task_options={"split_line": True})})


def saved(folder, data, model=None):
    """A checkpoint of a stock Trainer after two steps."""
    trainer = L.Trainer(max_steps=2, default_root_dir=folder, **QUIET)
    trainer.fit(model or Plain(), data)
    trainer.save_checkpoint(folder / "run.ckpt")
    return folder / "run.ckpt"


@pytest.mark.slow
def test_a_checkpoint_gives_the_datamodule_at_its_place_from_any_folder(tmp_path, monkeypatch):
    captions(tmp_path, 9)
    coco(tmp_path, BOXES)
    (tmp_path / "prompts.yaml").write_text("caption: [Say it.]")
    monkeypatch.chdir(tmp_path)
    arguments = {
        "train": {"a": "captions/captions.jsonl", "b": Entry(tmp_path / "instances.json", augment=["flip"])},
        "fewshot": FewShot(novel=("dog",), phase="novel", k_shot=2),
        "prompts": "prompts.yaml",
        "packing": True,
        "max_length": 128,
    }
    checkpoint, expected = saved(tmp_path, module(**arguments)), batches(module(**arguments), 5)[2:]
    assert torch.load(checkpoint, weights_only=True)["datamodule_hyper_parameters"]["max_length"] == 128
    monkeypatch.chdir(tmp_path / "captions")
    assert_same_batches(batches(MultimodalDataModule.load_from_checkpoint(checkpoint), 3), expected)
    with open(checkpoint, "rb") as file:
        assert MultimodalDataModule.load_from_checkpoint(file, num_workers=3).options.num_workers == 3


def test_a_checkpoint_of_the_command_line_gives_the_datamodule_with_its_models_processor(tmp_path):
    entry = captions(tmp_path, 9)
    options = "data=custom", f"+data.train.a.path={entry['path']}", "data.batch_size=2", "model.patch_size=12"
    train(tmp_path / "run", *options, "trainer.max_steps=2")
    data = MultimodalDataModule.load_from_checkpoint(tmp_path / "run/checkpoints/last.ckpt")
    (batch,) = batches(data, 1)
    assert batch.keys == batches(module(train={"a": entry}, batch_size=2), 3)[2].keys
    assert (batch.image_pos_index >= 0).sum(dim=1).tolist() == [16, 16] and data.options.run_dir is None


@pytest.mark.parametrize("argument", ["processor", "train"])
def test_a_live_object_is_not_stored_and_is_asked_for(tmp_path, argument):
    entry = captions(tmp_path, 9)
    spec = ModelSpec(template="chatml", image_size=48, tokens_per_tile=4)
    live = {argument: spec if argument == "processor" else {"a": {**entry, "task": Caption(prompts=["Eh?"])}}}
    arguments = {"train": {"a": entry}, **live}
    checkpoint = saved(tmp_path, module(**arguments))
    with pytest.raises(ConfigError, match=rf"`{argument}` held a live object \((ModelSpec|Caption)\).*again"):
        MultimodalDataModule.load_from_checkpoint(checkpoint)
    loaded = MultimodalDataModule.load_from_checkpoint(checkpoint, **live)
    assert_same_batches(batches(loaded, 1), batches(module(**arguments), 3)[2:])


@pytest.mark.parametrize(
    "keys",
    [
        {"format": "planted.Thing"},
        {"task": {"_target_": "planted.Thing"}},
        {"metrics": ["cider", {"name": "planted.Thing"}]},
        {"augment": {"photometric": [{"_target_": "planted.Thing"}]}},
        {"augment": ["flip", "lit_mm.runtime.cache.os.getcwd"]},
        {"phases": {"novel": {"task": "planted.Thing"}}},
    ],
    ids=str,
)
def test_a_checkpoint_never_chooses_code(tmp_path, monkeypatch, keys):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    stored = {"train": {"a": {"path": "a.json", **keys}}, "_instantiator": "planted.Thing"}
    torch.save({"datamodule_hyper_parameters": stored}, tmp_path / "a.ckpt")
    with pytest.raises(ConfigError, match=r"`train` names the class .* Pass `train` again, or pass trust=True"):
        MultimodalDataModule.load_from_checkpoint(tmp_path / "a.ckpt")
    assert MultimodalDataModule.load_from_checkpoint(
        tmp_path / "a.ckpt", train={"b": "b.json"}
    ).hparams.train.keys() == {"b"}


def test_a_class_of_the_users_loads_once_it_is_trusted_and_ours_without(tmp_path):
    path = coco(tmp_path, BOXES)["path"]
    ours = saved(tmp_path / "ours", module(train={"a": {"path": path, "task": "lit_mm.tasks.detection.Detection"}}))
    theirs = saved(tmp_path / "theirs", module(train={"a": {"path": path, "task": "examples.new_task.Count"}}))
    assert batches(MultimodalDataModule.load_from_checkpoint(ours), 1)[0].keys
    assert batches(MultimodalDataModule.load_from_checkpoint(theirs, trust=True), 1)[0].tasks[0] == [
        "examples.new_task.Count"
    ]


def test_a_checkpoint_without_arguments_asks_for_them(tmp_path):
    torch.save({"state_dict": {}}, tmp_path / "a.ckpt")
    with pytest.raises(ConfigError, match="does not hold the DataModule's arguments"):
        MultimodalDataModule.load_from_checkpoint(tmp_path / "a.ckpt")


class Photos(MultimodalDataModule):
    def __init__(self, path: str, rows: int = 2):
        super().__init__(train={"a": path}, processor="tiny", batch_size=rows, num_workers=0)
        self.save_hyperparameters()


class WithHyperparameters(Plain):
    def __init__(self, batch_size=7):
        super().__init__()
        self.save_hyperparameters()


def test_a_subclass_and_a_module_keep_hyperparameters_of_their_own(tmp_path):
    path = captions(tmp_path, 9)["path"]
    loaded = Photos.load_from_checkpoint(saved(tmp_path, Photos(path, rows=3)))
    assert dict(loaded.hparams) == {"path": path, "rows": 3}
    assert_same_batches(batches(loaded, 1), batches(Photos(path, rows=3), 3)[2:])
    model = WithHyperparameters()
    L.Trainer(max_steps=1, default_root_dir=tmp_path, **{**QUIET, "logger": True}).fit(model, module(train={"a": path}))
    assert len(model.seen[0].keys) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_lightning_cli_runs_the_datamodule_from_flags_and_from_its_saved_config(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    entries = {"a": {**captions(tmp_path, 9), "split_lines": True, "augment": True}, "b": coco(tmp_path, BOXES)["path"]}
    spec = {"template": "chatml", "image_size": 48, "tokens_per_tile": 4}
    data = {
        "train": entries,
        "fewshot": {"novel": ["dog"]},
        "codec": {"name": "plain", "decimals": 2},
        "num_workers": 0,
    }
    processor = {"class_path": "lit_mm.ModelSpec", "init_args": spec}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": {**data, "processor": processor}}))
    flags = [
        "--data.batch_size=3",
        "--trainer.max_steps=2",
        "--trainer.accelerator=cpu",
        "--trainer.limit_val_batches=0",
    ]
    first = LightningCLI(Plain, MultimodalDataModule, args=["fit", "--config=run.yaml", *flags])
    assert_same_batches(first.model.seen, batches(module(**data, processor=ModelSpec(**spec), batch_size=3), 2))

    folder = tmp_path / "lightning_logs/version_0"
    again = LightningCLI(
        Plain, MultimodalDataModule, args=["fit", f"--config={folder / 'config.yaml'}", "--data.processor=tiny"]
    )
    assert_same_batches(again.model.seen, first.model.seen)
    (checkpoint,) = (tmp_path / "lightning_logs/version_1").rglob("*.ckpt")
    assert MultimodalDataModule.load_from_checkpoint(checkpoint).options.batch_size == 3

    with pytest.raises(SystemExit):
        LightningCLI(Plain, MultimodalDataModule, args=["fit", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert re.search(r"--data\.batch_size BATCH_SIZE Rows per device\. [^(]*\(type: int, default: 4\)", shown)

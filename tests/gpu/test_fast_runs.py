"""Whole runs on the fast path end as those on the plain one do, and take the plain one where the fast one is wrong."""

import json
import warnings
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback

from lit_mm.errors import LitMMWarning
from lit_mm.models import fast_path, varlen
from lit_mm.models.recipes import Tiny
from lit_mm.training.speed import path_choice
from tests.families.zoo import saved
from tests.support import captions, command, on_ranks, picture, refusal, train
from tests.training.pairs import pair_file

pytestmark = pytest.mark.slow

SGD = "optimizer=sgd", "model.lr=0.1", "model.vision_lr=0.1", "trainer.max_steps=6"
"""Its steps follow the size of the gradient, which AdamW's would hide."""
PLAIN, FAST = ("model.attention=sdpa", "model.compile=false"), ("model.attention=varlen", "model.compile=true")
LORA = "model.lora_rank=4", "model.freeze=[vision,projector]"
QUIET = "trainer.enable_progress_bar=false", "data.num_workers=0"


class NotesThePath(Callback):
    """On the CPU it sets the compiler's backend. `aot_eager` leaves out C++, and `eager` also the backward graphs."""

    def __init__(self, path, backend="eager"):
        self.path, self.backend = path, backend

    def setup(self, trainer, pl_module, stage):
        torch.compiler.reset()
        if trainer.strategy.root_device.type == "cpu" and self.backend:
            fast_path.Compiler.backend = self.backend

    def on_train_end(self, trainer, pl_module):
        fast_path.Compiler.backend = "inductor"
        path = pl_module.path
        with open(self.path, "w") as file:
            json.dump([path.uses, *(path.compiler.failed if path.compiler else ())], file)


class KeepsTheStart(Callback):
    def on_fit_start(self, trainer, pl_module):
        KeepsTheStart.weights = {name: weight.cpu().clone() for name, weight in pl_module.state_dict().items()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {"captions": captions(folder, 24)["path"], "pairs": pair_file(folder, 12)}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """Gives the weights that a run ends with, and the path that it took."""

    def finished(device, kind, *overrides, backend="eager"):
        folder = tmp_path_factory.mktemp("run")
        notes = folder / "path"
        noting = f"+callbacks.n={{_target_:{__name__}.NotesThePath,path:'{notes}',backend:{backend}}}"
        own = f"trainer.accelerator={device}", f"run_dir={folder}/run", noting
        on_ranks(data[kind], "data.batch_size=4", *SGD, *QUIET, *own, *overrides)
        return torch.load(folder / "run/checkpoints/last.ckpt", "cpu")["state_dict"], json.loads(notes.read_text())

    return finished


@pytest.fixture(scope="module")
def assert_as_plain(run):
    """Within a share of what the plain run has learnt."""

    @cache
    def plain(device, kind, *overrides):
        end, _ = run(device, kind, *overrides, *PLAIN, f"+callbacks.start._target_={__name__}.KeepsTheStart")
        return flat({name: KeepsTheStart.weights[name] for name in end}), flat(end)

    def flat(weights):
        values = torch.cat([weight.float().flatten() for weight in weights.values()])
        return values[~values.isinf()]  # Gemma 4 stores infinite bounds.

    def check(weights, device, kind, *overrides):
        start, end = plain(device, kind, *overrides)
        assert (flat(weights) - end).norm() < (0.1 if device == "cuda" else 1e-3) * (end - start).norm()

    return check


def all_of_it(device, graphs=True):
    return ["flat rows, compiled blocks" + ", CUDA graphs" * (graphs and device == "cuda")]


def test_lora_with_checkpointing_and_accumulation_learns_the_same_when_compiled(run, assert_as_plain, device):
    settings = *LORA, "model.gradient_checkpointing=true", "trainer.accumulate_grad_batches=3"
    weights, path = run(device, "captions", *settings, *FAST, backend="inductor")
    assert path == all_of_it(device)
    assert_as_plain(weights, device, "captions", *settings)


def test_dpo_learns_the_same_when_compiled(run, assert_as_plain, device):
    settings = *LORA, "data.task=preference"
    weights, path = run(device, "pairs", *settings, *FAST)
    assert path == all_of_it(device, graphs=False)
    assert_as_plain(weights, device, "pairs", *settings)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_learn_on_packed_rows_what_one_plain_process_does(run, assert_as_plain, device, strategy):
    """On two ranks, or on one where there is only one GPU."""
    ranks, packed = 2 if device == "cpu" else min(2, torch.cuda.device_count()), "data.packing=true"
    shared = f"trainer={strategy}", f"trainer.devices={ranks}", f"data.batch_size={4 // ranks}"
    backend = "aot_eager" if strategy == "fsdp" else "eager"  # FSDP frees weights that a backward graph has saved.
    weights, path = run(device, "captions", packed, "data.max_length=128", *shared, *FAST, backend=backend)
    assert path == all_of_it(device, graphs=strategy == "ddp")
    assert_as_plain(weights, device, "captions", packed, "data.max_length=128")


def test_by_default_a_gpu_has_flat_rows_and_a_short_run_is_not_compiled(run, device):
    assert run(device, "captions")[1] == ["flat rows" if device == "cuda" else ""]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [(), ("model.quantize=nf4",), ("model.dtype=float16",)], ids=str)
def test_a_long_run_on_a_gpu_is_compiled_by_default_and_ends_with_the_plain_ones_loss(data, tmp_path, settings):
    losses = []
    for name, path in (("plain", PLAIN), ("fast", ())):
        torch.compiler.reset()
        own = (
            f"data.test={data['captions']}",
            "data.overlap=keep",
            "trainer.max_steps=300",
            f"run_dir={tmp_path / name}",
        )
        printed = command("train", data["captions"], *LORA, *QUIET, *own, *settings, *path)
        losses.append(json.loads((tmp_path / name / "metrics.json").read_text())["test/captions/loss"])
    assert f"Training with {all_of_it('cuda')[0]}." in printed
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "uses"),
    [
        *((name, all_of_it("cuda")) for name in ("smolvlm", "llava", "qwen2_5_vl", "qwen3_vl")),
        *((name, ["compiled blocks"]) for name in ("gemma3", "gemma4_small")),
    ],
)
def test_the_main_families_learn_the_same_when_compiled_on_a_gpu(run, assert_as_plain, tmp_path, name, uses):
    settings = "model=hf", f"model.name={saved(name, tmp_path)}", "model.lora_rank=4", "checkpoint.all_weights=true"
    if name == "gemma4_small":  # In bfloat16, even its eager and its sdpa attention end 41% of a run apart.
        settings += ("trainer.precision=32-true",)
    weights, path = run("cuda", "captions", *settings, "model.compile=true")
    assert path == uses
    assert_as_plain(weights, "cuda", "captions", *settings)


@pytest.mark.gpu
def test_graphs_that_leave_no_room_to_validate_are_given_up(run, assert_as_plain, monkeypatch):
    monkeypatch.setattr(path_choice, "_ROOM_TO_VALIDATE", 1.0)
    settings = *LORA, "data.holdout=4", "data.max_new_tokens=2"
    with pytest.warns(LitMMWarning, match="the graphs leave too little memory to validate"):
        weights, path = run("cuda", "captions", *settings, *FAST)
    assert path == all_of_it("cuda", graphs=False)
    assert_as_plain(weights, "cuda", "captions", *settings)


class OwnKind:
    processor = Tiny().processor

    def build(self):
        return Tiny().build()


class AsksTheModel(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batch = batch

    def on_before_backward(self, trainer, pl_module, loss=None):
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            assert pl_module.model(**self.batch.model_inputs()).loss.isfinite()

    on_after_backward = on_before_backward


@pytest.mark.parametrize(("attention", "uses"), [("varlen", "flat rows"), ("sdpa", "")])
def test_a_users_model_and_callbacks_work_on_either_path(data, device, tmp_path, attention, uses):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/own.yaml").write_text(f"# @package _global_\nmodel:\n  kind: {__name__}.OwnKind\n")
    own = f"--config-dir={tmp_path}/conf", "model=own", f"+callbacks.a._target_={__name__}.AsksTheModel"
    notes = f"+callbacks.n={{_target_:{__name__}.NotesThePath,path:'{tmp_path}/path'}}"
    where = f"trainer.accelerator={device}", f"run_dir={tmp_path}/run", "trainer.max_steps=2"
    command("train", data["captions"], *own, notes, *where, *QUIET, f"model.attention={attention}")
    assert json.loads((tmp_path / "path").read_text()) == [uses]


def test_a_model_that_equals_its_stored_reference_ties_on_every_pair(data, device, tmp_path):
    model = "model=hf", f"model.name={saved('qwen3_vl', tmp_path / 'qwen')}", "model.attention=varlen"
    pairs = data["pairs"], "data.task=preference", "mode=test", f"trainer.accelerator={device}"
    scores = train(tmp_path / "run", *pairs, *model)
    assert (scores["test/pairs/reward_accuracy"], scores["test/pairs/reward_margin"]) == (0.5, 0)


def samples_see_each_other(right):
    def attention(layer, query, *more, cu_seq_lens_q, max_length_q, **options):
        whole = {"cu_seq_lens_q": cu_seq_lens_q[[0, -1]], "max_length_q": query.shape[2]}
        return right(layer, query, *more, **whole, **options)

    return attention


def values_get_no_gradient(right):
    return lambda layer, query, key, value, *more, **options: right(layer, query, key, value.detach(), *more, **options)


def gradients_are_doubled(right):
    def attention(*arguments, **options):
        attended = right(*arguments, **options)[0]
        return 2 * attended - attended.detach(), None

    return attention


def the_kernel_crashes(right):
    return lambda *_, **__: 1 / 0


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (samples_see_each_other, "differs from the plain path's by"),
        (values_get_no_gradient, "gradient differs"),
        (gradients_are_doubled, "gradient differs"),
        (the_kernel_crashes, "fails with ZeroDivisionError"),
    ],
)
def test_a_planted_fault_makes_the_run_say_so_and_take_the_plain_path(
    run, assert_as_plain, device, monkeypatch, fault, said
):
    monkeypatch.setattr(varlen, "attention", fault(varlen.attention))
    with pytest.warns(LitMMWarning, match=f"takes a plainer path: in a trial with flat rows, .*{said}"):
        weights, path = run(device, "captions", "model.attention=varlen")
    assert path == [""]
    assert_as_plain(weights, device, "captions")


def test_blocks_that_do_not_compile_are_named_and_run_as_they_are(run, assert_as_plain, monkeypatch):
    monkeypatch.setattr(fast_path.Compiler, "backend", staticmethod(lambda graph, inputs: 1 / 0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LitMMWarning)
        weights, _ = run("cpu", "captions", *FAST, backend="null")
    named = [str(item.message).split(" runs uncompiled")[0] for item in caught if "uncompiled" in str(item.message)]
    assert named == ["CLIPEncoderLayer", "LlamaDecoderLayer", "the loss"]
    assert_as_plain(weights, "cpu", "captions")


class LacksMemory(Callback):
    """For more than so many tokens. On a GPU the allocator itself refuses."""

    steps = 0

    def __init__(self, tokens):
        self.tokens = tokens

    def on_fit_start(self, trainer, pl_module):
        LacksMemory.steps = 0
        pl_module.model.get_input_embeddings().register_forward_pre_hook(self.allocate)

    def allocate(self, layer, inputs):
        if inputs[0].numel() > self.tokens and inputs[0].is_cuda:
            inputs[0].new_empty(2**40)
        elif inputs[0].numel() > self.tokens:
            raise torch.OutOfMemoryError

    def on_train_batch_start(self, *_):
        LacksMemory.steps += 1


def test_a_late_batch_that_will_not_fit_stops_the_run_before_its_first_step(device, tmp_path, capsys):
    path = captions(tmp_path, 60)["path"]
    with open(path, "a") as file:
        print(json.dumps({"id": 60, "image": str(picture(tmp_path / "long.png")), "caption": "box " * 900}), file=file)
    limit = f"+callbacks.m={{_target_:{__name__}.LacksMemory,tokens:800}}"
    own = "model.attention=varlen", "data.batch_size=6", f"trainer.accelerator={device}", f"run_dir={tmp_path}/run"
    line = refusal(capsys, "train", path, *QUIET, *own, limit, "default_epochs=2")
    assert line.endswith("out of memory in training. Set data.batch_size=3 trainer.accumulate_grad_batches=2.")
    assert LacksMemory.steps == 0

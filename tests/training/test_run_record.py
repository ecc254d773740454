"""A checkpoint holds what differs from its base, and all of that."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from lit_mm import ChatSession
from lit_mm.errors import ConfigError
from lit_mm.training.checkpoint.record import read_checkpoint
from lit_mm.training.checkpoint.restoring import restore
from lit_mm.training.checkpoint.saving import AtomicCheckpointIO
from tests.support import chat, command, on_ranks, picture, write_json
from tests.training.pretrained import LORA, WATCH, Watch, assert_same_training, held, on, run, saved_base, saved_halves

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]
CONSTANT = "schedule=constant", "model.warmup=0"
"""So that a short run is the start of a longer one."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved_base(tmp_path_factory.mktemp("base"))


def assert_restores_what_trained(checkpoint):
    """Against the watched model in memory, with peft's own merge."""
    for layer in Watch.model.modules():
        if hasattr(layer, "base_layer"):
            layer.merge()
    trained = {
        name.replace(".base_layer", ""): v for name, v in Watch.model.state_dict().items() if "lora_" not in name
    }
    torch.testing.assert_close(dict(restore(checkpoint).model.state_dict()), trained, atol=1e-7, rtol=0)


def test_last_and_best_hold_only_the_adapter_and_resume_bit_for_bit(base, tmp_path):
    options = *on(base), *LORA, *CONSTANT, "model.lora_dropout=0.1", "+data.train.c.holdout=0.5"
    whole = run(tmp_path / "whole", *options, WATCH, steps=4)
    assert_restores_what_trained(whole)
    for path in (whole, whole.with_name("best.ckpt")):
        assert {"lora_" in name for name in held(path)} == {True}
    cut = run(tmp_path / "cut", *options)
    assert_same_training(run(tmp_path / "cut", *options, f"ckpt={cut}", steps=4), whole)


def test_all_weights_makes_a_checkpoint_that_outlives_a_change_of_the_base(tmp_path):
    base = saved_base(tmp_path / "base")
    checkpoint = run(tmp_path / "run", *on(base), *LORA, WATCH, "checkpoint.all_weights=true")
    assert set(held(checkpoint)) == set(Watch.model.state_dict())
    saved_base(base, seed=1)
    assert_restores_what_trained(checkpoint)
    resumed = run(
        tmp_path / "run", *on(base), *LORA, WATCH, f"ckpt={checkpoint}", "checkpoint.all_weights=false", steps=3
    )
    assert_restores_what_trained(resumed)


def test_what_init_from_brought_stays_through_a_resume_though_it_is_frozen(base, tmp_path):
    first = run(tmp_path / "first", *on(base), "model.lora_rank=2", "model.freeze=[vision]")
    merged = restore(first).model.state_dict()
    second = run(tmp_path / "second", *on(base), *LORA, f"init_from={first}")
    shutil.rmtree(tmp_path / "first")
    run(tmp_path / "second", *on(base), *LORA, WATCH, f"ckpt={second}", steps=3)
    assert_restores_what_trained(second)
    brought = {name.replace(".base_layer", ""): value for name, value in held(second).items() if "lora_" not in name}
    assert any("connector" in name for name in brought) and not any("vision_model" in name for name in brought)
    torch.testing.assert_close(brought, {name: merged[name] for name in brought}, atol=0, rtol=0)


def test_random_weights_are_kept_though_they_never_train(tmp_path):
    """The rows of new tokens, and a weight that the base's files lack."""
    base = saved_base(tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    del tensors[next(name for name in tensors if "vision_model" in name and name.endswith("fc1.weight"))]
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    frozen = "model.freeze=[vision,language]", "data.codec={name:bins,bins:10}"
    assert_restores_what_trained(run(tmp_path / "run", *on(base)[:-1], *frozen, WATCH))


@pytest.mark.parametrize("lost", ["connector", "layers.0.mlp.up_proj.lora_"])
def test_a_missing_tensor_that_the_base_does_not_supply_is_an_error(base, tmp_path, capsys, lost):
    options = *on(base), "model.lora_rank=2", "model.freeze=[vision]"
    path = run(tmp_path / "run", *options, steps=1)
    checkpoint = torch.load(path)
    checkpoint["state_dict"] = {name: value for name, value in checkpoint["state_dict"].items() if lost not in name}
    torch.save(checkpoint, path)
    with pytest.raises(ConfigError, match=f"lacks . tensors that its base does not supply, such as .*{lost}"):
        restore(path)
    for use in ("ckpt", "init_from"):
        with pytest.raises(SystemExit):
            run(tmp_path / use, *options, f"{use}={path}")
        assert "that its base does not supply" in capsys.readouterr().err


def test_two_stages_of_llava_train_and_the_second_opens_with_the_first_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "data/a.png")
    (tmp_path / "data/captions.csv").write_text("image,caption\na.png,A shape.\n")
    write_json(tmp_path / "data/chats.json", [chat("<image>What?", "A shape.", image="a.png")])
    stages = (
        "data/captions.csv data.template=plain run_dir=runs/stage1",
        "data/chats.json data.template=chatml init_from=runs/stage1/checkpoints/last.ckpt run_dir=runs/stage2 "
        "model.freeze=[vision] model.projector_lr=2e-5",
    )
    small = *saved_halves(tmp_path)[1:], "trainer.max_steps=2", "trainer.accelerator=cpu", "data.num_workers=0"
    for line in stages:
        command("train", "model=composed", *line.split(), *small, WATCH)
    first, second = (tmp_path / f"runs/stage{number}/checkpoints/last.ckpt" for number in (1, 2))
    layers = [restore(path).model.get_decoder().layers[0].mlp.up_proj.weight for path in (first, second)]
    assert not torch.equal(*layers) and not any(".layers." in name for name in held(first))
    shutil.rmtree(tmp_path / "runs/stage1")
    assert_restores_what_trained(second)
    assert not any("vision_tower" in name for name in held(second))
    command("export", second, "out")
    assert "<|im_start|>" in (tmp_path / "out/chat_template.jinja").read_text()
    assert {value.dtype for value in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}


def test_under_another_template_init_from_keeps_the_projector_and_each_tokens_embedding(tmp_path):
    composed = saved_halves(tmp_path)
    first = run(tmp_path / "first", *composed, "data.template=plain", "data.codec={name:bins,bins:10}")
    before = restore(first)
    # At this rate the language model ends where it starts, which shows what it started from.
    stage = "data.template=chatml", "model.freeze=[vision]", "model.lr=1e-30", "model.projector_lr=1e-30"
    second = run(tmp_path / "second", *composed, f"init_from={first}", *stage)
    after = restore(second)
    old, new = (one.chat_format.tokenizer.get_vocab() for one in (before, after))
    assert "<|im_start|>" in new.keys() - old.keys() and any(new[token] != old[token] for token in old)
    rows = [
        one.model.get_input_embeddings().weight[[ids[token] for token in old]]
        for one, ids in ((before, old), (after, new))
    ]
    torch.testing.assert_close(*rows, atol=1e-20, rtol=0)
    projectors = [one.model.model.multi_modal_projector.state_dict() for one in (before, after)]
    torch.testing.assert_close(*projectors, atol=1e-20, rtol=0)


@pytest.mark.parametrize(("strategy", "use"), [("ddp", "ckpt"), ("fsdp", "ckpt"), ("fsdp", "init_from")])
def test_two_ranks_go_on_from_a_small_checkpoint_and_write_that_of_one_device(base, tmp_path, strategy, use):
    options = *on(base), *LORA, *CONSTANT, "optimizer=sgd"
    first = run(tmp_path / "first", *options)
    options += (f"{use}={first}",)
    alone, shared = run(tmp_path / "alone", *options, steps=4), tmp_path / "shared/checkpoints/last.ckpt"
    ranks = f"trainer={strategy}", "trainer.devices=2", "trainer.accelerator=cpu", f"run_dir={tmp_path / 'shared'}"
    data = "data=custom", f"+data.train.c.path={tmp_path / 'captions/captions.jsonl'}", "data.max_tiles=1"
    on_ranks(*options, *ranks, *data, "data.batch_size=1", "data.num_workers=0", "trainer.max_steps=4")
    torch.testing.assert_close(held(shared), held(alone), atol=1e-6, rtol=0)
    torch.testing.assert_close(restore(shared).model.state_dict(), restore(alone).model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("holding", ["model.dtype=bfloat16", "model.quantize=nf4"])
def test_a_run_in_fewer_bits_resumes_bit_for_bit_and_is_exported_and_asked(base, tmp_path, holding):
    options = *on(base), "model.lora_rank=2", "model.freeze=[vision]", *CONSTANT, holding
    first = f"init_from={run(tmp_path / 'first', *options)}"  # So that frozen weights are stored too.
    whole, cut = run(tmp_path / "whole", *options, first), run(tmp_path / "cut", *options, first, steps=1)
    assert_same_training(run(tmp_path / "cut", *options, f"ckpt={cut}"), whole)
    assert ChatSession(whole, device="cpu").ask("What?", next(tmp_path.glob("captions/*.png")), max_new_tokens=4).text

    command("export", whole, tmp_path / "out", "--dtype", "float32")
    exported, stored = AutoModelForImageTextToText.from_pretrained(tmp_path / "out").state_dict(), held(whole)
    layer = "model.text_model.layers.0.mlp.up_proj"
    learnt = 2 * stored[f"{layer}.lora_B.default.weight"] @ stored[f"{layer}.lora_A.default.weight"]
    assert learnt.abs().max() > 1e-4
    torch.testing.assert_close(exported[f"{layer}.weight"], stored[f"{layer}.base_layer.weight"].float() + learnt)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
@pytest.mark.parametrize("read", [read_checkpoint, AtomicCheckpointIO().load_checkpoint])
def test_a_checkpoints_weights_are_mapped(tmp_path, read):
    torch.save({"lit_mm": {"version": 2}, "state_dict": {"weight": torch.ones(9)}}, tmp_path / "a.ckpt")
    weight = read(tmp_path / "a.ckpt")["state_dict"]["weight"]
    (line,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path / "a.ckpt") in line)
    start, end = (int(address, 16) for address in line.split()[0].split("-"))
    assert start <= weight.data_ptr() < end


def test_a_checkpoint_of_flash_attention_is_exported_and_asked_without_it(base, tmp_path):
    path = run(tmp_path / "run", *on(base), *LORA, steps=1)
    image = next(tmp_path.glob("captions/*.png"))
    answer = ChatSession(path).ask("What?", image, max_new_tokens=4).text
    checkpoint = torch.load(path)
    checkpoint["lit_mm"]["model"]["attention"] = "flash_attention_2"  # It cannot train without a GPU.
    torch.save(checkpoint, path)
    assert ChatSession(path, device="cpu").ask("What?", image, max_new_tokens=4).text == answer
    command("export", path, tmp_path / "out")
    assert "flash" not in (tmp_path / "out/config.json").read_text()

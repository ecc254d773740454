"""A checkpoint opens on the base that it was trained on, and on no other."""

import hashlib
import json
import re
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.training.checkpoint.restoring import restore
from tests.support import command, picture, refusal
from tests.training.pretrained import LORA, held, on, run, saved_base
from tests.training.test_export import card_of

pytestmark = pytest.mark.slow


def assert_same_weights(first, second):
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=0, rtol=0)


def test_a_changed_base_is_refused_and_a_moved_one_is_found_by_its_new_name(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = saved_base(tmp_path / "base", max_shard_size="20KB")
    path = run(tmp_path / "run", *on("base"), *LORA)
    (base / "README.md").write_text("Nothing that a model reads.")
    unread = "README.md", "generation_config.json", "model.safetensors.index.json"
    files = [file for file in base.iterdir() if file.name not in unread]
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    named = {"name": str(base), "revision": None, "sha256": hashes, "dtype": "bfloat16"}
    assert len(files) > 2 and torch.load(path)["lit_mm"]["base"] == {"name": named}

    monkeypatch.chdir(base.parent / "run")
    trained, moved = restore(path), base.rename(tmp_path / "moved")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot be found" in refusal(capsys, "chat", path)
    saved_base(base, seed=1, max_shard_size="20KB")
    line = refusal(capsys, "export", path, tmp_path / "out")
    assert ".safetensors of" in line and "--base FOLDER" in line and not (tmp_path / "out").exists()
    for use in ("ckpt", "init_from"):
        with pytest.raises(SystemExit):
            run(tmp_path / use, *on(base), *LORA, f"{use}={path}", steps=3)
        option = re.search(r"name a copy with (\S+)FOLDER", capsys.readouterr().err)[1]

    assert_same_weights(restore(path, base=[str(moved)]), trained)
    run(tmp_path / "run", f"{option}{moved}", f"ckpt={path}", steps=3)  # As the error words it, and without `model=`.
    assert torch.load(path)["lit_mm"]["base"] == {"name": {**named, "name": str(moved)}}
    config = json.loads((moved / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 0.1
    (moved / "config.json").write_text(json.dumps(config))
    assert "config.json of" in refusal(capsys, "chat", path)


def test_a_changed_lost_or_new_file_of_the_tokenizer_template_or_processor_is_noticed(tmp_path):
    base = saved_base(tmp_path / "base")
    path = run(tmp_path / "run", *on(base), *LORA, steps=1)
    for name in ("chat_template.jinja", "tokenizer.json", "tokenizer_config.json", "processor_config.json"):
        text = (base / name).read_text()
        (base / name).write_text(f"{text} ")
        with pytest.raises(ConfigError, match=f"{name} of"):
            restore(path)
        (base / name).unlink()
        with pytest.raises(ConfigError, match=f"{name} of"):
            restore(path)
        (base / name).write_text(text)
    whole = run(tmp_path / "whole", *on(base), *LORA, "checkpoint.all_weights=true", steps=1)
    (base / "special_tokens_map.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"special_tokens_map\.json of"):
        restore(path)
    with pytest.warns(LitMMWarning, match=r"holds every weight, but special_tokens_map\.json of"):
        restore(whole)


def test_a_hub_base_is_loaded_at_its_revision_after_the_hub_has_moved_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, old, new = tmp_path / "hub/models--someone--small", "a" * 40, "b" * 40

    def publish(revision, seed):
        saved_base(repository / "snapshots" / revision, seed=seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(revision)

    publish(old, 0)
    path = run(tmp_path / "run", *on("someone/small"), *LORA)
    trained = restore(path)
    publish(new, 1)
    (repository / "snapshots" / old / "vocab.txt").write_text("Fetched later, by another program.")
    assert_same_weights(restore(path), trained)
    run(tmp_path / "run", *on("someone/small"), *LORA, f"ckpt={path}", steps=3)
    record = torch.load(path)["lit_mm"]
    assert (record["model"]["name"], record["base"]["name"]["revision"]) == ("someone/small", old)
    assert all("lora_" in name for name in held(path))
    command("export", path, tmp_path / "out", "--adapter")
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["revision"] == old

    shutil.rmtree(repository / "snapshots" / old)
    assert f"someone/small at revision {old}" in refusal(capsys, "chat", path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_export_has_the_type_of_the_base_unless_another_is_asked_for(tmp_path, dtype):
    path = run(tmp_path / "run", *on(saved_base(tmp_path / "base", dtype=dtype)), *LORA, steps=1)
    for folder, options, expected in (("same", (), dtype), ("asked", ("--dtype", "bfloat16"), torch.bfloat16)):
        command("export", path, tmp_path / folder, *options)
        assert {value.dtype for value in load_file(tmp_path / folder / "model.safetensors").values()} == {expected}
        config = json.loads((tmp_path / folder / "config.json").read_text())
        assert {f"torch.{part['dtype']}" for part in (config, config["text_config"])} == {str(expected)}
        card = card_of(tmp_path / folder)
        assert card["pipe"].dtype == expected and card["ask"](str(picture(tmp_path / "a.png")), "?", max_new_tokens=2)

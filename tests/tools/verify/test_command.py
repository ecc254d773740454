import json
import re

import pytest

from lit_mm.errors import LitMMWarning
from lit_mm.families.llava import Llava
from lit_mm.tools.verify.verify import CHECKS, verify
from tests.families.zoo import saved
from tests.support import SMOLVLM, command, from_hub, refusal


class Unpackable(Llava):
    cannot_pack = "its layers carry a state."


UNPACKABLE = f"data.family={__name__}.Unpackable"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved("llava", tmp_path_factory.mktemp("a model, saved"))


def results(printed):
    return {name: re.search(rf"{check.claim} +(do not use|\w+)", printed)[1] for name, check in CHECKS.items()}


def test_the_tiny_model_passes_all_that_needs_no_processor():
    printed = command("verify", "tiny", "data.packing=true", "data.max_tiles=4", "data.video=native")
    assert "not checked: a video: this model has no video form" in printed
    assert results(printed) == {**dict.fromkeys(CHECKS, "passed"), "pixels": "skipped", "inputs": "skipped"}


@pytest.mark.slow
def test_a_folder_passes_with_its_weights_and_needs_none_otherwise(folder, capsys):
    settings = ["data.packing=true", "data.template=chatml", "data.codec=bins", "model.lora_rank=2", "model.freeze=[]"]
    printed = command("verify", folder, *settings, "--weights")
    assert set(results(printed).values()) == {"passed"} and "<loc0" in printed
    (folder / "model.safetensors").unlink()
    with pytest.warns(LitMMWarning, match="model.attention=flash_attention_2 is not checked"):
        printed = command(
            "verify", folder, "data.exact_pixels=true", "model.attention=flash_attention_2", "model.freeze=[]"
        )
    assert set(results(printed).values()) == {"passed"} and "never run: model.vision_tower" in printed
    assert "cannot load" in refusal(capsys, "verify", folder, "--weights")


@pytest.mark.slow
def test_refused_packing_fails_the_command_only_when_it_is_set(folder, capsys, monkeypatch):
    from lit_mm.cli import main

    assert results(command("verify", folder, UNPACKABLE))["packed"] == "do not use"
    monkeypatch.setattr("sys.argv", ["lit-mm", "verify", str(folder), UNPACKABLE, "data.packing=true"])
    with pytest.raises(SystemExit) as stop:
        main()
    printed = capsys.readouterr().out
    assert stop.value.code == 1 and results(printed)["packed"] == "refused" and "Set data.packing=false" in printed


def test_a_model_that_its_family_refuses_is_one_line(tmp_path, capsys):
    settings = saved("llava", tmp_path) / "processor_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "patch_size": None}))
    assert "no patch_size" in refusal(capsys, "verify", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["data.packing=true"], "name the model before"),
        (["tiny", "+data.pakking=true"], "Did you mean 'packing'"),
    ],
)
def test_settings_that_cannot_be_checked_are_refused(capsys, arguments, said):
    assert said in refusal(capsys, "verify", *arguments)


def test_smolvlm_passes_with_its_real_processor_and_config(smol_processor):
    report = verify(smol_processor, from_hub("AutoConfig", SMOLVLM), packing=True, max_tiles=1)
    assert {result.status for result in report.results.values()} == {"passed"}, report.faults

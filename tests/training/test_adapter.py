"""`lit-mm export --adapter`: in peft, the folder gives the logits of the model that trained."""

import pytest
import torch
from peft import PeftModel
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.training.checkpoint.restoring import restore
from lit_mm.training.export.exporting import export
from tests.support import SMOLVLM, command, from_hub, picture
from tests.training.pretrained import (
    LORA,
    WATCH,
    Watch,
    assert_same_training,
    logits_of,
    on,
    run,
    saved_base,
    saved_halves,
)
from tests.training.test_export import card_of, inputs_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]


@pytest.mark.parametrize(
    ("name", "frozen", "codec"),
    [
        ("idefics3", "[vision,projector]", "plain"),
        ("idefics3", "[]", "plain"),
        ("llava", "[]", "{name:bins,bins:10}"),
        ("gemma3", "[vision]", "{name:bins,bins:10}"),
        ("qwen2_vl", "[]", "plain"),
    ],
)
def test_the_cards_lines_give_the_logits_of_the_model_that_trained(tmp_path, name, frozen, codec):
    options = *on(saved_base(tmp_path / "base", name))[:-1], f"model.freeze={frozen}", f"data.codec={codec}"
    path = run(tmp_path / "run", *options, "model.lora_rank=2", "model.lora_alpha=6", WATCH)
    command("export", path, tmp_path / "out", "--adapter")
    card, image = card_of(tmp_path / "out"), picture(tmp_path / "a.png")
    inputs = inputs_for(card["pipe"], image, "What?")
    with torch.no_grad():
        expected = Watch.model.eval()(**inputs).logits
        torch.testing.assert_close(card["pipe"].model(**inputs).logits, expected, atol=1e-5, rtol=0)
        with card["pipe"].model.disable_adapter():
            assert not torch.allclose(card["pipe"].model(**inputs).logits, expected, atol=1e-3)
    assert card["ask"](str(image), "What?", max_new_tokens=2)


def test_what_an_adapter_cannot_carry_is_refused_and_nothing_is_written(tmp_path):
    base = on(saved_base(tmp_path / "base"))
    full = run(tmp_path / "full", *base, steps=1)
    composed = *saved_halves(tmp_path), "data.template=plain"
    newline = *on(saved_base(tmp_path / "next_base", "llava_next")), "model.lora_rank=2"
    causes = {
        "holds no adapter": full,
        "image_newline has changed": run(tmp_path / "newline", *newline, steps=1),
        "differs from the base's outside the adapter": run(tmp_path / "next", *base, *LORA, f"init_from={full}"),
        "not one pretrained model": run(tmp_path / "composed", *composed, *LORA, steps=1),
    }
    for cause, path in causes.items():
        with pytest.raises(ConfigError, match=f"{cause}.*without --adapter"):
            export(path, tmp_path / "out", adapter=True)
        assert not (tmp_path / "out").exists()


def test_smolvlm_with_rank_8_writes_under_50_mb_that_resume_bit_for_bit_and_load_in_peft(tmp_path, smol_processor):
    lora = "model.lora_rank=8", "model.freeze=[vision,projector]", "model.lr=1e-3"
    options = "model=smolvlm", "model.tile_size=128", *lora, "schedule=constant", "model.warmup=0", "data.batch_size=1"
    whole, cut = run(tmp_path / "whole", *options), run(tmp_path / "cut", *options, steps=1)
    assert_same_training(run(tmp_path / "cut", *options, f"ckpt={cut}"), whole)
    print(f"checkpoint: {whole.stat().st_size / 1e6:.1f} MB")
    assert whole.stat().st_size < 50e6 and cut.stat().st_size < 50e6

    command("export", whole, tmp_path / "out", "--adapter")
    processor, image = from_hub("AutoProcessor", tmp_path / "out"), Image.open(picture(tmp_path / "a.png"))
    adapted = PeftModel.from_pretrained(
        from_hub("AutoModelForImageTextToText", SMOLVLM, dtype=torch.float32), tmp_path / "out"
    )
    found, expected = logits_of(adapted, processor, image), logits_of(restore(whole).model, processor, image)
    print(f"largest difference of logits: {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    with adapted.disable_adapter():
        assert (logits_of(adapted, processor, image) - expected).abs().max() > 0.1

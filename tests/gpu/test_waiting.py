"""lit_mm's part of a step never waits for the device. transformers' own model code does."""

import linecache

import pytest
import torch

from lit_mm.batches.batch import Collator
from lit_mm.families.registry import family_of
from lit_mm.models.tuning import Tuning
from lit_mm.tools.verify.trial import Trial
from lit_mm.training.losses import sample_losses
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import all_models, built
from tests.gpu.waits import ours, waits
from tests.support import captions, train

MODELS = all_models()


@pytest.mark.parametrize(
    "wait",
    [
        lambda values: values.tolist(),
        lambda values: values.nonzero(),
        lambda values: values[values > 1],
        lambda values: values[[2, 0]],
        lambda values: bool(values.any()),
        lambda values: torch.tensor([1, 2], device=values.device),
    ],
)
def test_each_kind_of_wait_is_found_with_its_line(device, wait):
    values = torch.arange(4, device=device)
    with waits(device) as found:
        values.index_select(0, values).sum()
        wait(values)
    assert set(found) == {f"{__file__}:{wait.__code__.co_firstlineno}"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("name", MODELS)
def test_no_familys_inputs_or_loss_wait(device, name, tmp_path, monkeypatch):
    """With text, images and a clip, packed where the family can be. `-s` prints transformers' waits."""
    processor, config = MODELS[name]()
    family, model = family_of(processor, config), built(config).to(device).train()
    trial = Trial(tmp_path, processor, config, {"video": "native" if family.video else "frames"}, Tuning())
    samples, collate = list(trial.samples.values()), Collator.of(trial.chat_format, multiple=8)
    batches = [trial.batch(samples)] + (
        [] if family.cannot_pack else [collate([samples[:2], samples[2:]], packed=True)]
    )
    monkeypatch.setattr(sample_losses, "CHUNK", 32 * config.get_text_config().vocab_size)
    for batch in batches:
        # On the meta device a copy from the CPU shows, and reading a value fails.
        moved, elsewhere = batch.to(device), batch.to("meta" if device == "cpu" else device)
        with waits(device) as found:
            inputs = elsewhere.model_inputs()
            SampleLosses(model)(model, moved)[0].sum().backward()
        print(name, "packed" if batch.packed else "padded", len(found), *sorted(set(found)), sep="\n  ")
        assert ours(found) == []
        assert {value.device for value in inputs.values() if torch.is_tensor(value)} == {elsewhere.input_ids.device}


def line_of(place):
    file, _, line = place.rpartition(":")
    return file, int(line)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", ["[]", "[vision,projector]"])
def test_a_step_that_does_not_log_waits_only_inside_the_model(device, tmp_path, freeze):
    entries = [f"+data.train.{name}.path={captions(tmp_path, 32, name)['path']}" for name in "ab"]
    watch = f"{{_target_:tests.gpu.waits.WatchSteps,path:'{tmp_path}/waits',after:3,until:7}}"
    steps = "trainer.max_steps=5", "trainer.accumulate_grad_batches=2", "data.batch_size=4", "data.num_workers=1"
    own = f"trainer.accelerator={device}", f"+callbacks.w={watch}", f"model.freeze={freeze}"
    train(tmp_path / "run", "data=custom", *entries, *steps, *own)
    found = (tmp_path / "waits").read_text().splitlines()
    assert any("/transformers/" in place for place in found), "nothing was watched"
    assert ours(found) == []
    if device == "cuda":  # On the CPU, the counters that Lightning and the optimizer keep there look like the device's.
        outside = [linecache.getline(*line_of(place)).strip() for place in found if "/transformers/" not in place]
        # The model's `masked_scatter` waits in each backward pass for the gradient of an image's features.
        assert outside == ["loss.backward(*args, **kwargs)"] * (4 if freeze == "[]" else 0)

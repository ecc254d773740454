"""Whatever the order of loading, looking, fitting and testing, no sample is repeated or passed over unasked."""

import shutil

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner

from lit_mm import MultimodalDataModule, Pipeline
from lit_mm.errors import ConfigError, LitMMWarning
from tests.support import QUIET, batches, captions, command, keys_of, module
from tests.test_datamodule import Plain


@pytest.fixture
def arguments(tmp_path):
    entries = {"train": {"a": captions(tmp_path, 24)}, "val": {"v": captions(tmp_path, 2, "v")}}
    return {**entries, "processor": "tiny", "num_workers": 0, "batch_size": 2}


@pytest.fixture
def stream(arguments):
    """The keys of the first batches, and the state after three."""
    data = module(**arguments)
    first, state = batches(data, 3), data.state_dict()
    return [batch.keys for batch in (*first, *batches(data, 3))], state


def fitted(data, **options):
    """The keys of the batches of a new run of two steps, and its Trainer."""
    model, trainer = Plain(), L.Trainer(max_steps=2, **{**QUIET, **options})
    trainer.fit(model, data)
    return [batch.keys for batch in model.seen], trainer


@pytest.mark.parametrize("before", ["nothing", "validate", "fit"])
@pytest.mark.parametrize("through", ["datamodule", "pipeline"])
def test_a_loaded_state_starts_the_next_run_until_a_restart(arguments, stream, before, through):
    (keys, state), data = stream, MultimodalDataModule(**arguments)
    if before != "nothing":
        getattr(L.Trainer(max_steps=1, **QUIET), before)(Plain(), data)
    (data if through == "datamodule" else data.pipeline).load_state_dict(state)
    assert fitted(data)[0] == keys[3:5]
    data.pipeline.restart()
    assert fitted(data)[0] == keys[:2]


def test_a_loader_in_use_follows_a_state_from_before_the_first_batch_and_a_restart(arguments, stream):
    pipeline = Pipeline(**arguments)
    beginning, loader = pipeline.state_dict(), pipeline.train_loader()
    for go_back in (lambda: pipeline.load_state_dict(beginning), pipeline.restart):
        loader.skip(2)
        go_back()
        assert loader.next_batch().keys == stream[0][0] and pipeline.state_dict()["stream"]["batches"] == 1
    with pytest.raises(ConfigError, match="not the state of a Pipeline"):
        pipeline.load_state_dict(loader.state_dict())


def test_a_checkpoint_gives_its_next_batch_with_any_accumulation_and_class(arguments, stream, tmp_path):
    class Mine(MultimodalDataModule):
        pass

    data = MultimodalDataModule(**arguments)
    fitted(data, accumulate_grad_batches=2)[1].save_checkpoint(tmp_path / "a.ckpt")
    L.Trainer(**QUIET).validate(Plain(), data)
    assert keys_of(batches(Mine.load_from_checkpoint(tmp_path / "a.ckpt"), 2)) == keys_of(batches(data, 2))
    with pytest.warns(LitMMWarning, match="steps_per_epoch stays 6"):
        Mine.load_from_checkpoint(tmp_path / "a.ckpt", steps_per_epoch=5).train_dataloader()
    other = Mine.load_from_checkpoint(tmp_path / "a.ckpt", batch_size=3)
    other.pipeline.restart()
    assert [len(keys) for keys in fitted(other)[0]] == [3, 3]
    torch.save({"MultimodalDataModule": stream[1]}, tmp_path / "bare.ckpt")
    with pytest.raises(ConfigError, match="does not hold the DataModule's arguments"):
        Mine.load_from_checkpoint(tmp_path / "bare.ckpt", num_workers=0)


def test_the_tokenizer_needs_no_files_and_a_subclass_may_have_a_pipeline_of_its_own(arguments, stream, tmp_path):
    class Downloading(MultimodalDataModule):
        def prepare_data(self):
            self.pipeline = "mine"
            shutil.move(tmp_path / "away", tmp_path / "captions")

    shutil.move(tmp_path / "captions", tmp_path / "away")
    data = Downloading(**arguments)
    assert len(data.tokenizer) > 256 and fitted(data)[0] == stream[0][:2]


def test_the_tuner_cannot_report_a_batch_size_that_no_batch_had(arguments, tmp_path):
    trainer = L.Trainer(default_root_dir=tmp_path, **QUIET)
    with pytest.raises(ConfigError, match=r"hparams\.batch_size was changed, which has no effect"):
        Tuner(trainer).scale_batch_size(Plain(), datamodule=MultimodalDataModule(**arguments), init_val=4, max_trials=2)


@pytest.mark.parametrize(("stages", "tested"), [(("train", "val"), "best.ckpt"), (("train",), "last.ckpt")])
def test_a_checkpoint_callback_of_the_users_does_not_choose_the_weights_to_test(arguments, tmp_path, stages, tested):
    entries = [f"+data.{stage}.e.path={arguments['val']['v']['path']}" for stage in (*stages, "test")]
    entries.append("+data.train.e.overlap=keep")
    keep = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,every_n_train_steps:1,save_top_k:-1}"
    run = f"run_dir={tmp_path / 'run'}", "trainer.max_steps=2", "data.num_workers=0", f"+callbacks.keep={keep}"
    assert f"Testing {tmp_path / 'run/checkpoints' / tested}" in command("train", "data=custom", *entries, *run)

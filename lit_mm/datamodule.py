"""The DataModule: Lightning's hooks over a `Pipeline`."""

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torchmetrics import MetricCollection

from lit_mm.batches.batch import Batch
from lit_mm.errors import ConfigError
from lit_mm.fewshot.study import Study
from lit_mm.pipeline.arguments import Arguments, taking_fields_of
from lit_mm.pipeline.hyperparameters import read_lightning_checkpoint, state_in, storable, stored_arguments
from lit_mm.pipeline.loaders import EvalLoader, TrainLoader
from lit_mm.pipeline.pipeline import GenerationOptions, Pipeline, Process, State, checked_state
from lit_mm.results import Prediction

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase


class MultimodalDataModule(LightningDataModule):
    """Named dataset entries in, batches for a vision-language model out.

    dm = MultimodalDataModule(
        train={"cells": Entry("data/cells", task="detection", holdout=0.1)},
        processor="HuggingFaceTB/SmolVLM-256M-Instruct",
        batch_size=8,
    )
    Trainer().fit(my_module, dm)
    """

    @taking_fields_of(Arguments)
    def __init__(self, arguments: Arguments) -> None:
        """Named dataset entries in, batches for a vision-language model out."""
        super().__init__()
        self._arguments, self.options = arguments, arguments.options
        self._built: Pipeline | None = None
        self._first_state: State | None = None
        """One that was loaded before the pipeline was built."""
        # Not through `save_hyperparameters`, which would keep live objects, and have a Trainer refuse a
        # LightningModule with a hyperparameter of the same name. A subclass with other arguments saves its own.
        self._saved = storable(arguments.given) if type(self).__init__ is MultimodalDataModule.__init__ else {}
        self.hparams.update(copy.deepcopy(self._saved))

    @cached_property
    def pipeline(self) -> Pipeline:
        """Built at its first use, which opens the datasets and loads the processor."""
        return self._the_pipeline

    @property
    def _the_pipeline(self) -> Pipeline:
        """A subclass may have an attribute `pipeline` of its own."""
        if self._built is None:
            self._built = Pipeline.from_arguments(self._arguments, self._first_state)
        return self._built

    def prepare_data(self) -> None:
        """Build the indexes and fetch the processor. Every fault in the entries' settings shows here."""
        _ = self._the_pipeline

    def setup(self, stage: str | None = None) -> None:
        """Open the datasets and load the processor. Lightning calls this; in your own code, call it before a loader."""
        trainer, process = self.trainer, self.own_process()
        training = stage in (None, "fit", "validate")
        accumulation = None if not training else trainer.accumulate_grad_batches if trainer else 1
        if trainer is None:
            self._the_pipeline.show_overview(process, accumulation)
            self._the_pipeline.write_manifest(process)  # Under a Trainer this waits, as it may yet load other shots.
            return
        self._the_pipeline.show_overview(process, accumulation, trainer.max_steps, trainer.max_epochs)
        if stage == "fit" and trainer.global_step == 0:
            self._the_pipeline.begin_run()

    def teardown(self, stage: str | None = None) -> None:
        if self._built is not None:
            self._built.close()

    def train_dataloader(self) -> TrainLoader:
        """This rank's training batches: a mix of all train entries."""
        self._refuse_changed_hyperparameters()
        trainer = self._running_trainer()
        loader = self._the_pipeline.train_loader(
            trainer.accumulate_grad_batches if trainer else None, self.own_process()
        )
        loader.trainer_ends_epochs = self.trainer is not None
        return loader

    def val_dataloader(self) -> list[EvalLoader]:
        """A loader for each val entry, in the order of `names("val")`."""
        return list(self._the_pipeline.eval_loaders("val", self.own_process()).values())

    def test_dataloader(self) -> list[EvalLoader]:
        """A loader for each test entry, in the order of `names("test")`."""
        return list(self._the_pipeline.eval_loaders("test", self.own_process()).values())

    def predict_dataloader(self) -> list[EvalLoader]:
        """A loader for each predict entry, in the order of `names("predict")`."""
        return list(self._the_pipeline.eval_loaders("predict", self.own_process()).values())

    def state_dict(self) -> dict[str, Any]:
        """The place in the training data and the few-shot shots. Lightning saves it in each checkpoint."""
        return self._the_pipeline.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state. Lightning calls this when it resumes."""
        checked_state(state_dict)
        if (trainer := self._running_trainer()) is None:
            if self._built is None:
                self._first_state = state_dict
            else:
                self._built.load_state_dict(state_dict)
        elif trainer.state.fn == "fit":
            self._the_pipeline.resume(state_dict)
        else:  # Testing a checkpoint must not move the stream.
            self._the_pipeline.follow(state_dict)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: object = None,
        hparams_file: str | os.PathLike[str] | None = None,
        weights_only: bool | None = None,
        *,
        trust: bool = False,
        **overrides: Any,
    ) -> Self:
        """The DataModule of a run, with its few-shot shots and at its place in the stream.

        Args:
            checkpoint_path: A checkpoint of `lit-mm train`, or of your own Trainer.
            map_location: Has no effect, as no tensor is kept.
            hparams_file: A YAML or CSV file of arguments, to use in place of the checkpoint's.
            weights_only: False unpickles the checkpoint, for one of your own that holds other objects.
            trust: Import the classes outside lit_mm that the checkpoint names.
            **overrides: Arguments of the constructor. One that held a live object, such as a processor, is needed.
        """
        checkpoint = read_lightning_checkpoint(checkpoint_path, weights_only is not False)
        data = cls(**stored_arguments(cls, checkpoint, hparams_file, overrides, trust), **overrides)
        if not any(data._arguments.entries.values()):
            raise ConfigError(
                "the checkpoint does not hold the DataModule's arguments. Pass them, as to its constructor."
            )
        if (state := state_in(checkpoint, cls)) is not None:
            data.load_state_dict(state)
        return data

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The model's, with any tokens that were added for the image or for boxes."""
        if self._built is not None:
            return self._built.tokenizer
        return self._arguments.chat_format(self.options.family).tokenizer

    @property
    def fewshot(self) -> Study | None:
        """The few-shot phase, with its `manifest` and `references`."""
        return self._the_pipeline.fewshot

    def trained_categories(self) -> list[str]:
        """The categories of which training can show an annotation."""
        return self._the_pipeline.trained_categories()

    def names(self, stage: str) -> list[str]:
        """The entries of `train`, `val`, `test` or `predict`, in the order of their loaders."""
        return self._the_pipeline.names(stage)

    def generation_options(self, name: str, stage: str | None = None) -> GenerationOptions:
        """What `model.generate` needs beside `batch.generation_inputs()`: the entry's length limit and end tokens."""
        return self._the_pipeline.generation_options(name, stage or self._running_stage(name))

    def decode(self, batch: Batch, ids: torch.Tensor) -> list[Prediction]:
        """One prediction per target. `ids` are the generated tokens, with or without the prompt in front."""
        return self._the_pipeline.decode(batch, ids)

    def metrics(self, name: str, stage: str | None = None) -> MetricCollection:
        """New metrics for an entry, to be updated with `(dm.decode(batch, ids), batch.targets)`."""
        return self._the_pipeline.metrics(name, stage or self._running_stage(name))

    def counts(self) -> dict[str, int]:
        """How many training samples this rank has drawn, shortened and found bad, as `train/NAME/WHAT`."""
        return self._the_pipeline.counts()

    def own_process(self) -> Process:
        """This process's place in the run, as the Trainer has it."""
        if (trainer := self.trainer) is None:
            return Process.current()
        folder, on_cpu = Path(trainer.default_root_dir), trainer.strategy.root_device.type == "cpu"
        asked = getattr(trainer.lightning_module, "eval_batching", None) if self._running_trainer() else None
        return Process(trainer.global_rank, trainer.world_size, folder, trainer.num_devices, on_cpu, None, asked)

    def _running_trainer(self) -> Trainer | None:
        """`self.trainer` stays set after a run."""
        return self.trainer if self.trainer is not None and self.trainer.state.status == TrainerStatus.RUNNING else None

    def _refuse_changed_hyperparameters(self) -> None:
        """Lightning's Tuner writes to them, and would report a batch size that no batch ever had."""
        for name, value in self._saved.items():
            if self.hparams.get(name, value) != value:
                raise ConfigError(f"hparams.{name} was changed, which has no effect. Pass {name} to the constructor.")

    def _running_stage(self, name: str) -> str | None:
        """Where stages share an entry's name, the one that the Trainer is evaluating is meant."""
        running = self.trainer.state.stage if self.trainer is not None else None
        stage = running.dataloader_prefix if running else None
        return stage if stage and stage != "train" and name in self.names(stage) else None

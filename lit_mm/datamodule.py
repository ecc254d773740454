"""The DataModule. It composes the stages, and gives them Lightning's hooks."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torchmetrics import MetricCollection

from lit_mm import components
from lit_mm.batching import Batch
from lit_mm.console import show
from lit_mm.encoding.language import Language
from lit_mm.entries.config import parse_entries
from lit_mm.entries.dataset import open_datasets, warn_of_overlap
from lit_mm.entries.entry import Entry
from lit_mm.entries.overview import show_audit, show_batch, show_entries
from lit_mm.entries.phases import Phase
from lit_mm.errors import ConfigError, located, unknown
from lit_mm.families.choosing import family_of
from lit_mm.fewshot.config import FewShotConfig
from lit_mm.fewshot.manifest import write_manifest
from lit_mm.fewshot.study import Study
from lit_mm.loading.evaluation import EvalLoader
from lit_mm.loading.options import Options
from lit_mm.loading.pipeline import Pipeline
from lit_mm.loading.tally import Tally
from lit_mm.loading.training import TrainLoader
from lit_mm.metrics import metrics_for
from lit_mm.results import Prediction
from lit_mm.stream.schedule import Topology

Entries = Mapping[str, Any] | None
STATE_VERSION = 1


class MultimodalDataModule(LightningDataModule):
    """Named dataset entries in, batches for a vision-language model out.

    `train`, `val`, `test` and `predict` map names to entries (see `EntryConfig`). `processor` is a model's name or
    folder, its processor, or a `ModelSpec`. `fewshot` holds the fields of `FewShotConfig`.
    All other arguments are the fields of `Options`.
    """

    def __init__(
        self,
        train: Entries = None,
        val: Entries = None,
        test: Entries = None,
        predict: Entries = None,
        *,
        processor: Any = None,
        fewshot: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.options: Options = components.construct(Options, components.plain(options), "data", {})
        self._fewshot: FewShotConfig | None = None
        if fewshot is not None:
            with located("fewshot"):
                self._fewshot = components.construct(FewShotConfig, components.plain(fewshot), "few-shot", {})
        entries = {"train": train, "val": val, "test": test, "predict": predict}
        self._configs = parse_entries(entries, self._fewshot.phase if self._fewshot else None)
        self._stored_shots: dict[str, Any] | None = None
        self._processor = processor
        self._loader: TrainLoader | None = None
        self._stream_state: dict[str, Any] | None = None
        self._loaded_by_hand: dict[str, Any] | None = None
        self._tallies: dict[str, Tally] = {}
        self._shown: set[str] = set()

    @cached_property
    def _phase(self) -> Phase:
        return Phase(open_datasets(self._configs), self._fewshot, self._stored_shots)

    @cached_property
    def _language(self) -> Language:
        return Language(family_of(self._processor), self.options.template, self.options.codec)

    @cached_property
    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._phase, self._get_language, self.options)
        for stage in ("val", "test"):
            for entry in pipeline.entries[stage].values():
                with located(entry.dataset.label):
                    metrics_for(entry)
        return pipeline

    def _lenient_pipeline(self) -> Pipeline:
        """For `lit-mm check`: over all samples that can be read, whatever else the files hold."""
        return Pipeline(Phase(open_datasets(self._configs, strict=False)), self._get_language, self.options)

    def _get_language(self) -> Language:
        return self._language

    @property
    def tokenizer(self) -> Any:
        return self._language.tokenizer

    @property
    def fewshot(self) -> Study | None:
        """The few-shot phase, with its `manifest` and `references`."""
        return self._phase.study

    def trained_categories(self) -> list[str]:
        """The categories of which training can show an annotation."""
        return self._phase.trained_categories()

    def prepare_data(self) -> None:
        """Build the indexes and fetch the processor. Every fault in the entries' settings shows here."""
        _ = self._pipeline

    def setup(self, stage: str | None = None) -> None:
        self.prepare_data()
        if stage == "fit" and self.trainer is not None and self.trainer.global_step == 0:
            # A look at a batch before the run must not cost the run that batch.
            self._loader, self._stream_state = None, self._loaded_by_hand
        if self._first_time("entries"):
            self._show_entries(training=stage in (None, "fit", "validate"))
            warn_of_overlap(self._pipeline.datasets)
        if self.fewshot and self._first_time("audit"):
            show_audit(self.fewshot)
        if self.trainer is None:  # A Trainer may yet load other shots from a checkpoint.
            self._write_manifest()

    def teardown(self, stage: str | None = None) -> None:
        if self._loader is not None:
            self._loader.close()

    def train_dataloader(self) -> TrainLoader:
        self._write_manifest()
        loader = self._train_loader()
        if self._stream_state is not None:
            loader.load_state_dict(self._stream_state)
            self._stream_state = None
        loader.counted_outside = self.trainer is not None
        return loader

    def val_dataloader(self) -> list[EvalLoader]:
        return self._eval_loaders("val")

    def test_dataloader(self) -> list[EvalLoader]:
        return self._eval_loaders("test")

    def predict_dataloader(self) -> list[EvalLoader]:
        return self._eval_loaders("predict")

    def names(self, stage: str) -> list[str]:
        """The entries of `train`, `val`, `test` or `predict`, in the order of their loaders."""
        return list(self._pipeline.entries[stage])

    def generation_options(self, name: str, stage: str | None = None) -> dict[str, Any]:
        """What `model.generate` needs beside `batch.generation_inputs()`: the entry's length limit and end tokens."""
        entry = self._entry(name, stage)
        stops = self._language.stop_ids(entry.encoder.template)
        return {
            "max_new_tokens": entry.max_new_tokens,
            "eos_token_id": stops or None,
            "pad_token_id": self._language.pad_id,
        }

    def decode(self, batch: Batch, ids: torch.Tensor) -> list[Prediction]:
        """One prediction per target. `ids` are the generated tokens, with or without the prompt in front."""
        if not batch.targets:
            return []
        prompt = batch.prompts()[0].to(ids.device)
        if ids.shape[1] >= prompt.shape[1] and torch.equal(ids[:, : prompt.shape[1]], prompt):
            ids = ids[:, prompt.shape[1] :]
        return [self._language.read(row, target) for row, target in zip(ids.tolist(), batch.targets, strict=True)]

    def metrics(self, name: str, stage: str | None = None) -> MetricCollection:
        """New metrics for an entry, to be updated with `(dm.decode(batch, ids), batch.targets)`."""
        return metrics_for(self._entry(name, stage))

    def counts(self) -> dict[str, int]:
        """How many training samples this rank has drawn, shortened and found bad, as `train/NAME/WHAT`."""
        tally = self._tally("train")
        kinds = {"samples": tally.drawn, "truncated": tally.truncated, "bad": {n: len(k) for n, k in tally.bad.items()}}
        return {f"train/{name}/{kind}": of.get(name, 0) for name in tally.sizes for kind, of in kinds.items()}

    def state_dict(self) -> dict[str, Any]:
        stream = self._stream_state or (self._loader and self._loader.state_dict())
        return {"version": STATE_VERSION, "stream": stream, "fewshot": self.fewshot and self.fewshot.details}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("version") != STATE_VERSION:
            raise ConfigError(
                f"the data's state has version {state_dict.get('version')}, not {STATE_VERSION}. Upgrade lit_mm."
            )
        if state_dict["fewshot"] and self._fewshot:
            self._restore_shots(state_dict["fewshot"])
        if self.trainer is None or self.trainer.state.fn in (None, "fit"):
            self._stream_state = state_dict["stream"]
            self._loaded_by_hand = state_dict["stream"] if self.trainer is None else None
            if self._stream_state is None:
                self._loader = None
            elif self._loader is not None:
                self.train_dataloader()  # Its holder will not ask again. FSDP's Trainer, for one, loads state late.

    def _restore_shots(self, stored: dict[str, Any]) -> None:
        assert self._fewshot is not None
        settings = stored["settings"]
        if settings["phase"] != self._fewshot.phase or stored == self._stored_shots:
            return  # Such as base weights that are tested on novel shots.
        before = self.fewshot.details if "_phase" in vars(self) and self.fewshot else None
        if before == stored:
            return
        self._stored_shots, self._loader = stored, None
        self._shown -= {"audit", "manifest"}
        for cached in ("_phase", "_pipeline"):
            vars(self).pop(cached, None)
        if settings["phase"] == "novel" and self._topology(1).rank == 0:
            show(
                f"Using the shots stored in the checkpoint (k_shot={settings['k_shot']}, "
                f"seed={settings['seed']}), not those of this run's settings."
            )

    def _write_manifest(self) -> None:
        folder = self._folder()
        if folder and self.fewshot and self._first_time("manifest"):
            write_manifest(folder, self.fewshot.details)

    def _topology(self, batch_size: int) -> Topology:
        if (trainer := self.trainer) is not None:
            return Topology(batch_size, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches)
        if dist.is_available() and dist.is_initialized():
            return Topology(batch_size, dist.get_rank(), dist.get_world_size())
        return Topology(batch_size)

    def _folder(self) -> Path | None:
        folder = self.options.run_dir or (self.trainer and self.trainer.default_root_dir)
        return Path(folder) if folder else None

    def _tally(self, stage: str) -> Tally:
        if stage not in self._tallies:
            self._tallies[stage] = self._pipeline.tally(stage, self._folder())
        return self._tallies[stage]

    def _train_loader(self) -> TrainLoader:
        topology = self._topology(self.options.batch_size)
        if self._loader is None or self._loader.topology != topology:
            self._loader = self._pipeline.train_loader(topology, self._observe)
        return self._loader

    def _eval_loaders(self, stage: str) -> list[EvalLoader]:
        self._write_manifest()
        topology = self._topology(self.options.eval_batch_size or self.options.batch_size)
        return self._pipeline.eval_loaders(stage, topology, self._tally(stage))

    def _observe(self, batch: Any) -> None:
        if isinstance(batch, Batch) and self._first_time("batch"):
            show_batch(batch, self.tokenizer)
        self._tally("train")(batch)

    def _first_time(self, what: str) -> bool:
        """True once, on rank 0."""
        first = what not in self._shown
        self._shown.add(what)
        return first and self._topology(1).rank == 0

    def _show_entries(self, training: bool) -> None:
        shares, samples, span = {}, 0.0, "epoch"
        if training and self.names("train"):
            loader = self._train_loader()
            mix, steps = loader.feed.mix, loader.progress.steps_per_epoch
            shares = {name: quota / sum(mix.quotas) for name, quota in zip(mix.names, mix.quotas, strict=True)}
            if (trainer := self.trainer) is not None:
                limits = [n for n in (trainer.max_steps, (trainer.max_epochs or 0) * steps) if n > 0]
                steps, span = (min(limits), "run") if limits else (steps, span)
            samples = steps * loader.samples_per_step
        show_entries(self._pipeline.datasets, shares, samples, span)

    def _entry(self, name: str, stage: str | None) -> Entry:
        """Where stages share a name, the one that the Trainer is running is meant; else test, val, predict."""
        running = self.trainer and self.trainer.state.stage and self.trainer.state.stage.dataloader_prefix
        entries = self._pipeline.entries
        stages = [stage] if stage else [s for s in (running, "test", "val", "predict") if s and s != "train"]
        for candidate in stages:
            if name in entries[candidate]:
                return entries[candidate][name]
        raise unknown("entry", name, {known for candidate in stages for known in entries[candidate]})

"""What makes a resumed run go on as it would have: the same dropout, its own rates, and its earlier results."""

from collections import Counter
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_mm.pipeline.overlap import rows_of
from lit_mm.runtime.ranks import from_each_rank
from lit_mm.runtime.seeding import stable_hash

_KEY, _VERSION = "lit_mm_results", 1


class SeededSteps(Callback):
    """Makes the model's own randomness, such as dropout, a function of seed, step and rank."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        within = batch_idx % trainer.accumulate_grad_batches
        _seed(pl_module.device, stable_hash(self.seed, trainer.global_step, within, trainer.global_rank))

    def on_test_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any) -> None:
        """Sampled answers then do not depend on where a test was stopped."""
        _seed(pl_module.device, stable_hash(self.seed, *batch.numbers))

    on_predict_batch_start = on_test_batch_start


def _seed(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class KeepRates(Callback):
    """The optimizer's stored state holds the earlier rates and weight decay. This run's own are put back."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        groups = trainer.optimizers[0].param_groups
        self._own = [{key: group[key] for key in ("initial_lr", "weight_decay")} for group in groups]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for group, own in zip(trainer.optimizers[0].param_groups, self._own, strict=True):
            group.update(own)
        trainer.lr_scheduler_configs[0].scheduler.base_lrs = [own["initial_lr"] for own in self._own]


class WholeRunResults(Callback):
    """Carries a `VisionLanguageModule`'s scores and sample counts in its checkpoints, for a resumed run's metrics.json.

    The counts are sums over the ranks, so a resume may have any number of them.
    """

    def __init__(self) -> None:
        self._earlier_counts: dict[str, int] = {}
        self._earlier_bad: list[str] = []

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        counts, bad = self._totals(pl_module)
        scores = {name: value if type(value) is int else float(value) for name, value in pl_module.results.items()}
        checkpoint[_KEY] = {"version": _VERSION, "scores": scores, "counts": counts, "bad": bad}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint.get(_KEY, {})
        if trainer.state.fn == "fit" and stored.get("version") == _VERSION:
            self._earlier_counts, self._earlier_bad = stored["counts"], stored["bad"]
            pl_module.results = stored["scores"] | pl_module.results

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """This is also called when a resume finds no step left to take."""
        pl_module.results |= self._totals(pl_module)[0]
        for name, dataset in pl_module.data.pipeline.datasets["train"].items():
            if count := len(rows_of(dataset.overlaps, "drop")):
                pl_module.results[f"train/{name}/left_for_evaluation"] = count

    def _totals(self, pl_module: Any) -> tuple[dict[str, int], list[str]]:
        """A bad sample counts once, however many ranks and legs have met it."""
        counts, bad = Counter(self._earlier_counts), set(self._earlier_bad)
        pipeline = pl_module.data.pipeline
        for own_counts, own_bad in from_each_rank((pipeline.counts(), pipeline.bad_keys())):
            counts.update(own_counts)
            bad |= own_bad
        distinct = Counter(f"train/{key.partition('/')[0]}/bad" for key in bad)
        return {**counts, **distinct}, sorted(bad)

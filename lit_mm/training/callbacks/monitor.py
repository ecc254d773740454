"""`checkpoint.monitor`: whether a validation gives that score, and which way it is better."""

import re
from pathlib import Path
from typing import Literal

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_mm.datamodule import MultimodalDataModule
from lit_mm.errors import ConfigError, unknown, warn
from lit_mm.metrics import higher_is_better
from lit_mm.training.losses.dpo import SCORES
from lit_mm.training.losses.dpo_batches import pair_entries

Direction = Literal["min", "max"]


def direction_of(monitor: str, data: MultimodalDataModule) -> Direction:
    """Lightning would report a wrong name only after the first epoch, and before saving it."""
    if monitor == "val/loss":
        return "min"
    of_pairs = [f"val/{entry}/{name}" for entry in pair_entries(data.pipeline, "val") for name in SCORES]
    if (own := "/".join(str(monitor).split("/")[:3])) in of_pairs:
        return "min" if "/rejected_" in own else "max"
    known = [f"val/{entry}/{name}" for entry in data.names("val") for name in ("loss", *data.metrics(entry, "val"))]
    # A score's name starts with its metric's, as do `map_50` and `loss/novel`.
    if not any(re.match(f"{re.escape(name)}(?![A-Za-z0-9])", str(monitor)) for name in known):
        raise unknown("checkpoint.monitor", monitor, ["val/loss", *known, *of_pairs])
    _, entry, score = monitor.split("/", 2)
    if (higher := higher_is_better(score, data.metrics(entry, "val"))) is None:
        higher = not score.partition("/")[0].endswith(("loss", "cer", "wer"))
        warn(
            f"the metric of {monitor} does not say which way is better, so {'higher' if higher else 'lower'} is taken. "
            "Set `higher_is_better` on its class."
        )
    return "max" if higher else "min"


class RequireScore(Callback):
    """Only a validation shows how a metric names its scores. If `monitor` is not among them, save and stop."""

    def __init__(self, monitor: str, last: Path) -> None:
        self.monitor, self.last = monitor, last

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or self.monitor in trainer.callback_metrics:
            return
        trainer.save_checkpoint(self.last, weights_only=False)
        scores = [name for name in trainer.callback_metrics if name.startswith("val/")]
        fault = unknown("checkpoint.monitor", self.monitor, scores)
        raise ConfigError(f"{fault} Resume with ckpt={self.last} and another checkpoint.monitor.")

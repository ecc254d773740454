"""Settings that Lightning would replace with a checkpoint's when it resumes."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lit_mm.training.evaluation.prediction_files import keep_as_best


class KeepRates(Callback):
    """The optimizer's stored state holds the earlier rates and weight decay. This run's own are put back."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        groups = trainer.optimizers[0].param_groups
        self._own = [{key: group[key] for key in ("initial_lr", "weight_decay")} for group in groups]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for group, own in zip(trainer.optimizers[0].param_groups, self._own, strict=True):
            group.update(own)
        trainer.lr_scheduler_configs[0].scheduler.base_lrs = [own["initial_lr"] for own in self._own]


class EarlyStoppingWithOwnPatience(EarlyStopping):
    @property
    def state_key(self) -> str:
        """That of the base class, under which checkpoints hold the count so far."""
        return super().state_key.replace(type(self).__qualname__, EarlyStopping.__qualname__, 1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({**state_dict, "patience": self.patience})


class BestCheckpoint(ModelCheckpoint):
    """Keeps `best.ckpt`. The best so far is the one beside the resumed file, as the run may have been moved."""

    def __init__(self, folder: Path, resumed: str | None, monitor: str, mode: str) -> None:
        super().__init__(
            folder, "best", monitor, mode=mode, enable_version_counter=False, save_on_train_epoch_end=False
        )
        self._own = folder.resolve() / "best.ckpt"
        self._earlier = Path(resumed).resolve().with_name("best.ckpt") if resumed else None

    @property
    def state_key(self) -> str:
        """That of the base class, under which checkpoints hold the best score so far."""
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__, 1)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        before = self.best_model_score
        super().on_validation_end(trainer, pl_module)
        if self.best_model_score is not before and trainer.is_global_zero:
            keep_as_best(Path(trainer.default_root_dir), pl_module.outcomes)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        score, path = state_dict["best_model_score"], str(self._earlier)
        if score is None or self._earlier is None or not self._earlier.is_file():
            return
        self.best_model_path = path
        if self._earlier == self._own:  # In another folder, the first validation writes a best.ckpt there.
            self.best_model_score = self.kth_value = score
            self.kth_best_model_path, self.best_k_models = path, {path: score}

"""A run's optimizer and schedule, and what a resume may change of them."""

from collections.abc import Mapping
from typing import NamedTuple

from lit_mm.errors import ConfigError, warn
from lit_mm.models.choice import Choice
from lit_mm.models.optimizers import ADAMW, COSINE


class Optimization(NamedTuple):
    optimizer: Choice
    schedule: Choice

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> "Optimization":
        """From a run's settings or a checkpoint's. Those of release 0.1.0 name neither. Nothing is imported."""
        return cls(
            Choice.of("optimizer", settings.get("optimizer"), ADAMW),
            Choice.of("schedule", settings.get("schedule"), COSINE),
        )

    def config(self) -> dict[str, object]:
        return {"optimizer": self.optimizer.config(), "schedule": self.schedule.config()}

    def check_resumes(self, earlier: "Optimization", path: str) -> None:
        """The stored state fits only its own optimizer, and would replace any new options."""
        if self.optimizer != earlier.optimizer:
            key = "optimizer._target_" if "." in earlier.optimizer.name else "optimizer"
            raise ConfigError(
                f"{path} was trained with the optimizer {earlier.optimizer}, and this run has {self.optimizer}. "
                f"To resume, pass {key}={earlier.optimizer.name} with the same options; "
                "to change it, use init_from in place of ckpt."
            )
        if self.schedule != earlier.schedule:
            warn(f"{path} was trained with the schedule {earlier.schedule}, and goes on with {self.schedule}.")

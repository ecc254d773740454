"""All our uses of Lightning's private names. tests/test_private_names.py fails when one of them goes."""

from typing import Any

from lightning.pytorch import Trainer


def turn_off_signal_handling(trainer: Trainer) -> None:
    """Lightning's handlers save or stop in mid-step, and on each rank at another moment. It has no option for this.

    Its way to tell the other ranks of a signal also waits for the GPU at every step.
    """
    _make_idle(trainer._signal_connector, "register_signal_handlers")
    _make_idle(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")


def _make_idle(owner: object, method: str) -> None:
    getattr(owner, method)  # Raises if Lightning has renamed the method.
    vars(owner)[method] = _nothing


def _nothing() -> None:
    """Not a lambda, as `ddp_spawn` pickles the Trainer."""


def validation_follows(trainer: Trainer) -> bool:
    """Whether Lightning will validate after the training batch that has just ended."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)


def validate_now(trainer: Trainer) -> None:
    """Run a validation at the start of a resumed fit. Lightning takes the one after a checkpoint's step as done."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating, loop.restarting = True, False
    loop.run()
    trainer.training = True
    loop._has_run = False  # Else a resumed epoch that has no batch left would never end.

"""Flags that say whether an answer is to be trained on."""

from lit_mm.sources.formats.chats.refusals import refusal
from lit_mm.sources.parsing.records import Record
from lit_mm.sources.parsing.tables import fold

_TRAINS_IF = {
    **dict.fromkeys(("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "do_train", "compute_loss"), True),
    "masked": False,
}
_SPANS = "train_detail", "training_detail"
_FOLDED = frozenset(map(fold, (*_TRAINS_IF, *_SPANS)))
_WORDS = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "desirable"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "undesirable"), False),
}
ALIKE = "train on every answer alike"


def as_switch(value: object) -> bool | None:
    """None for a value that is neither on nor off."""
    return _WORDS.get(str(value).strip().lower())


def is_trained(turn: Record) -> bool:
    """Of an answer, or of a part of one."""
    if not turn.has_any(_FOLDED):
        return True
    for name in _SPANS:
        if turn.look(name):
            raise refusal(turn, name, "marks spans of an answer, and only whole turns can be left out", ALIKE)
    trained = True
    for name, trains_if in _TRAINS_IF.items():
        if (value := turn.get(name)) is None:
            continue
        if (switch := as_switch(value)) is None:
            cause = f"is {str(value)[:30]}, and an answer is either trained on or not: write 1 or 0"
            raise refusal(turn, name, cause, f"{ALIKE}, even those that it turns off")
        trained &= switch == trains_if
    return trained


def accept_untrained(turn: Record) -> None:
    """Other turns than answers never carry loss. A flag that agrees counts as used, and any other is named."""
    if turn.has_any(_FOLDED):
        for name, trains_if in _TRAINS_IF.items():
            if as_switch(turn.look(name)) == (not trains_if):
                turn.get(name)

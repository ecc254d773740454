"""What becomes of a setting beside a checkpoint. Its field names the rule, and a run's inheritance applies it.

template: str | None = setting(None, FORM)
"""

from dataclasses import dataclass, field, fields
from enum import Flag
from typing import Any, TypeVar

T = TypeVar("T")


class Start(Flag):
    """The ways in which a run starts from a checkpoint."""

    NEVER = 0
    RESUME = 1
    """`ckpt` in training."""
    SCORING = 2
    """`ckpt` in the other modes."""
    NEW_RUN = 4
    """`init_from` in training."""
    NEW_SCORING = 8
    """`init_from` in the other modes."""
    WITH_CKPT = RESUME | SCORING
    ALWAYS = RESUME | SCORING | NEW_RUN | NEW_SCORING


@dataclass(frozen=True)
class Rule:
    taken: Start = Start.WITH_CKPT
    """The starts that take the checkpoint's value, unless the user has typed one."""
    fixed: Start = Start.NEVER
    """The starts that refuse any value but the checkpoint's."""
    only_in_training: bool = False
    """Whether the other modes ignore it, and so warn of a typed value."""
    decides_result: bool = True
    """If not, a command with another value still resumes an unfinished run."""


FORM = Rule(Start.ALWAYS, fixed=Start.RESUME)
"""The form in which the weights have learnt to read and to answer."""
SCORED_AS_TRAINED = Rule(Start.WITH_CKPT | Start.NEW_SCORING)
"""Only a new training run chooses it afresh."""
TRAINING = Rule(only_in_training=True)
SPEED = Rule(decides_result=False)
NOT_STORED = Rule(Start.NEVER)
INCIDENTAL = Rule(Start.NEVER, decides_result=False)


def setting(default: T, rule: Rule) -> T:
    """A dataclass's field with a rule. A plain field has `Rule()`: `ckpt` takes it, and `init_from` does not."""
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata={"rule": rule})  # type: ignore[return-value]
    return field(default=default, metadata={"rule": rule})


def rules_of(kind: Any, *section: str) -> dict[tuple[str, ...], Rule]:
    """The rule of each field of a dataclass, by its key in the config."""
    return {(*section, item.name): item.metadata.get("rule", Rule()) for item in fields(kind)}

import dataclasses
import inspect
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from annotated_types import Ge, Le

from lit_mm.errors import ConfigError
from lit_mm.runtime.validation import Count, Flag, NonNegative, Number, Positive, Share, Text, check, checked

Part = Literal["vision", "language"]


@dataclass(frozen=True)
@checked
class Settings:
    count: Count = 1
    rates: Positive | Sequence[Positive] = 1.0
    model: object = None
    unchecked: int = 0

    def __post_init__(self):
        if self.count > 9:
            raise ConfigError("too many")


@pytest.mark.parametrize(
    ("annotation", "good", "bad", "message"),
    [
        (Count, [1, 10**30], [0, True, "3", 3.0, None], "x must be a whole number of at least 1, not"),
        (Count | None, [None, 2], [0], "x must be a whole number of at least 1, not 0."),
        (Positive, [1, 1e-9], [0, True, "1", float("inf"), float("nan")], "x must be a number above 0, not"),
        (NonNegative, [0, 0.5], [-1, False], "x must be a number of at least 0, not"),
        (Number, [-1, 0.5], ["1", True], "x must be a number, not"),
        (Share, [0, 1, 0.5], [1.01, -0.1, True], "x must be a number from 0 to 1, not"),
        (Annotated[int, Ge(0), Le(255)], [0, 255], [256], "x must be a whole number from 0 to 255, not 256."),
        (Flag, [True, False], [1, "no", None], "x must be true or false, not"),
        (Text, ["", "a"], [3], "x must be a text, not 3. Put it in quotes."),
        (Text | os.PathLike[str], ["a", Path("a")], [["a"]], "a text or a path, not ['a']. Give a single one."),
        (Count | Literal["k"], [1, "k"], ["K", 0], "x must be a whole number of at least 1 or `k`, not"),
        (Part | None, ["vision", None], ["visoin"], "unknown x 'visoin'. Did you mean 'vision'? Choose from: language"),
        (Part, [], [["vision"], {}, 1], "Choose from: language, vision."),
        (Part | Sequence[Part], ["vision", [], ("vision",)], ["visoin", ["visoin"]], "Did you mean 'vision'?"),
        (Sequence[Count], [[1], (1, 2)], [1, "12"], "x must be a list, each item a whole number of at least 1, not"),
    ],
)
def test_a_type_takes_its_own_values_and_says_what_they_are(annotation, good, bad, message):
    for value in good:
        check("x", value, annotation)
    for value in bad:
        with pytest.raises(ConfigError) as refusal:
            check("x", value, annotation)
        assert message in str(refusal.value)


def test_a_checked_class_stays_a_dataclass_that_holds_what_it_was_given():
    rates, model = [1, 2], object()
    settings = Settings(2, rates, model, unchecked="any")
    assert settings.rates is rates and settings.model is model
    assert pickle.loads(pickle.dumps(Settings(2))) == Settings(2)
    with pytest.raises(ConfigError, match="rates must be a number above 0, not 0"):
        dataclasses.replace(settings, rates=[1, 0])


def test_a_subclass_checks_the_types_and_then_runs_the_own_checks():
    @dataclass(frozen=True)
    class Mine(Settings):
        extra: str = ""

    with pytest.raises(ConfigError, match="count must be a whole number"):
        Mine(count="10")
    with pytest.raises(ConfigError, match="too many"):
        Mine(count=10)


def test_a_constructors_arguments_are_checked_and_its_signature_stays():
    class Metric:
        @checked
        def __init__(self, most: Count = 1, *, exact: Flag = False):
            self.most = most

    assert Metric(3).most == 3 and list(inspect.signature(Metric).parameters) == ["most", "exact"]
    with pytest.raises(ConfigError, match="exact must be true or false, not 1"):
        Metric(exact=1)


def test_the_decorators_in_the_wrong_order_are_refused():
    with pytest.raises(TypeError, match="below @dataclass"):
        checked(dataclass(type("Late", (), {})))

import warnings

from lit_mm.cli import plain_messages
from lit_mm.errors import LitMMWarning, warn


def test_a_command_prints_each_of_our_warnings_once():
    for _ in range(2):
        with plain_messages():
            printed = [warnings.formatwarning(LitMMWarning(text), LitMMWarning, "a.py", 1) for text in "aba"]
        assert printed == ["warning: a\n", "warning: b\n", ""]


def test_a_script_gets_a_warning_once_and_without_a_line_of_source():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            warn("mind this")
    (one,) = caught
    (line,) = warnings.formatwarning(one.message, one.category, one.filename, one.lineno).splitlines()
    assert line.endswith("LitMMWarning: mind this")

import warnings

from lit_mm.cli import plain_messages
from lit_mm.errors import LitMMWarning


def test_a_command_prints_each_of_our_warnings_once():
    for _ in range(2):
        with plain_messages():
            printed = [warnings.formatwarning(LitMMWarning(text), LitMMWarning, "a.py", 1) for text in "aba"]
        assert printed == ["warning: a\n", "warning: b\n", ""]

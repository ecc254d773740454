from lit_mm.training.run.pasteable import command_line
from tests.manual.shell import words_of


def test_bash_reads_each_word_as_it_was():
    words = ["path='a b'", *(f"it's {odd}" for odd in ("$HOME", "`pwd`", '"so"', "\\", "*"))]
    line = command_line(*words)
    assert words_of(line)[-len(words) :] == words and " \"path='a b'\" " in line

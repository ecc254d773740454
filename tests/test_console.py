from lit_mm.runtime.console import command_line, show, show_table
from tests.manual.shell import words_of


def test_a_datasets_text_is_neither_markup_nor_a_command_to_the_terminal(capsys):
    text = "[bold]:cat:\x1b[2J"
    show(text)
    show_table("Faults", ["key"], [[text]])
    assert capsys.readouterr().out.count(r"[bold]:cat:\x1b[2J") == 2


def test_bash_reads_each_word_as_it_was():
    words = ["path='a b'", *(f"it's {odd}" for odd in ("$HOME", "`pwd`", '"so"', "\\", "*"))]
    line = command_line(*words)
    assert words_of(line)[-len(words) :] == words and " \"path='a b'\" " in line

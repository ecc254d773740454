from lit_mm.runtime.console import show, show_table


def test_a_datasets_text_is_neither_markup_nor_a_command_to_the_terminal(capsys):
    text = "[bold]:cat:\x1b[2J"
    show(text)
    show_table("Faults", ["key"], [[text]])
    assert capsys.readouterr().out.count(r"[bold]:cat:\x1b[2J") == 2

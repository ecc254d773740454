import json
import os
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from lit_mm.errors import ConfigError
from lit_mm.runtime.outputs import Output, starts_like
from tests.support import captions, command, refusal, write_json


def output(path):
    return Output(path, "lit-mm mine", starts_like(b"mine"), "Give another.")


def test_an_output_replaces_its_own_file_or_an_empty_one_and_keeps_a_link(tmp_path):
    (file := tmp_path / "file").touch()
    (link := tmp_path / "link").symlink_to(file)
    (tmp_path / ".file.4242.partial").write_text("of a killed command")
    output(file).write_text("mine 1")
    output(link).write_text("mine 2")
    assert link.is_symlink() and file.read_text() == "mine 2" and len(os.listdir(tmp_path)) == 2


def test_an_output_that_cannot_be_a_file_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "file/below", tmp_path / ("x" * 300)):
        with pytest.raises(ConfigError, match=r"cannot write .* Give another"):
            output(path)


def test_a_file_that_comes_during_the_work_is_kept_and_an_interrupted_output_leaves_nothing(tmp_path):
    late = output(tmp_path / "late")
    late.path.write_text("theirs")
    with pytest.raises(ConfigError, match="`lit-mm mine` did not write it"):
        late.write_text("mine")
    with pytest.raises(KeyboardInterrupt), output(tmp_path / "cut").writing() as draft:
        draft.write_text("mi")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"late": "theirs"}


@pytest.mark.parametrize("words", [("check", "--json", "{}"), ("preview", "steps=1", "out={}")])
def test_check_and_preview_replace_their_own_file_and_no_other(tmp_path, capsys, words):
    def writing(path):
        return [word.format(path) for word in words]

    dataset = Path(captions(tmp_path, 4)["path"])
    (page := tmp_path / "theirs.html").write_text("<!doctype html>\n<title>Mine</title>")
    for theirs in (dataset, page, Path(write_json(tmp_path / "theirs.json", {"version": 1, "samples": 3}))):
        before = theirs.read_bytes()
        assert "did not write it" in refusal(capsys, *writing(theirs), str(dataset))
        assert theirs.read_bytes() == before
    own = tmp_path / "own"
    command(*writing(own), str(dataset))
    first = own.stat().st_ino
    command(*writing(own), str(dataset))
    assert own.stat().st_ino != first


def test_report_replaces_its_own_table_and_plot_and_no_others(tmp_path, capsys):
    write_json(tmp_path / "0/config.yaml", {"data": {"fewshot": {"k_shot": 1}}})
    write_json(tmp_path / "0/metrics.json", {"test/a/accuracy": 0.5})
    command("report", str(tmp_path))
    (tmp_path / "0/metrics.json").write_text(json.dumps({"test/a/accuracy": 0.75}))
    command("report", str(tmp_path))
    assert "0.75" in (tmp_path / "report.csv").read_text()
    Figure().savefig(tmp_path / "report.png")
    assert "report.png exists" in refusal(capsys, "report", str(tmp_path))
    (tmp_path / "report.csv").write_text("model,score\n")
    assert "report.csv exists" in refusal(capsys, "report", str(tmp_path))

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_mm.errors import DataError, LitMMWarning
from lit_mm.training import step_log
from lit_mm.training.step_log import LoggedScores, LoggedStep

ODD_KEYS = ['a/"猫"\n', "a/\u2028\r"]


def step(number):
    return LoggedStep(number, range(number - 1, number), [ODD_KEYS, ["b/1"]], [0.5, number, 2.25], [3, 1, 4])


RECORDS = [step(1), step(2), LoggedScores(2, {"val/loss": 1.5}), step(3), step(4), LoggedScores(4, {"val/loss": 1.0})]


def written(folder, records=RECORDS):
    step_log.begin(folder, 0)
    step_log.append(folder, records)
    return folder / "steps.jsonl"


@settings(max_examples=40)
@given(share=st.floats(0, 1), resumed=st.integers(0, 4), junk=st.sampled_from([b"", b"\0" * 9, b"\0\0\n"]))
def test_a_resume_after_a_kill_at_any_byte_keeps_the_whole_lines_up_to_its_step(tmp_path_factory, share, resumed, junk):
    folder = tmp_path_factory.mktemp("log")
    path = written(folder)
    header, _, body = path.read_bytes().partition(b"\n")
    left = body[: round(share * len(body))]
    path.write_bytes(header + b"\n" + left + junk)
    step_log.begin(folder, resumed)
    step_log.append(folder, [step(resumed + 1)])
    whole = [record for record in RECORDS[: left.count(b"\n")] if record.step <= resumed]
    assert list(step_log.read(folder)) == [*whole, step(resumed + 1)]


@pytest.mark.filterwarnings("error")
def test_a_log_can_be_read_while_its_last_line_is_being_written(tmp_path):
    path = written(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    assert list(step_log.read(tmp_path)) == RECORDS[:-1]


def test_a_write_that_was_cut_short_costs_its_own_line_only_and_that_is_named(tmp_path):
    path = written(tmp_path, RECORDS[:2])
    path.write_bytes(path.read_bytes()[:-9])
    step_log.append(tmp_path, RECORDS[2:])
    with pytest.warns(LitMMWarning, match="steps.jsonl, line 3: it is damaged"):
        assert list(step_log.read(tmp_path)) == [RECORDS[0], *RECORDS[2:]]


def test_a_log_that_cannot_be_written_does_not_end_the_training(tmp_path):
    written(tmp_path).unlink()
    with pytest.warns(LitMMWarning, match="cannot write .*steps.jsonl.* Training goes on"):
        step_log.append(tmp_path, RECORDS)


def test_a_log_with_a_bom_and_crlf_reads_like_a_clean_one(tmp_path):
    path = written(tmp_path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    step_log.begin(tmp_path, 4)
    assert list(step_log.read(tmp_path)) == RECORDS


def test_a_loss_that_is_not_finite_is_stored_as_null(tmp_path):
    path = written(tmp_path, [LoggedStep(1, range(1), [["a/1"]], [math.inf], [1])])
    assert '"losses":[null]' in path.read_text() and math.isnan(next(step_log.read(tmp_path)).losses[0])


def test_a_resume_in_another_folder_takes_the_log_along_and_leaves_the_original(tmp_path):
    written(tmp_path / "old")
    step_log.begin(tmp_path / "new", 2, tmp_path / "old")
    assert list(step_log.read(tmp_path / "new")) == RECORDS[:3] and list(step_log.read(tmp_path / "old")) == RECORDS


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}\n', "Upgrade lit_mm"), ('{"mine": 1}\n', "Move the file")]
)
def test_a_newer_log_or_another_file_of_its_name_is_refused_and_kept(tmp_path, text, cause):
    (path := tmp_path / "steps.jsonl").write_text(text * 2)
    for use in (lambda: step_log.begin(tmp_path, 0), lambda: list(step_log.read(tmp_path))):
        with pytest.raises(DataError, match=cause):
            use()
    assert path.read_text() == text * 2

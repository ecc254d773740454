from lit_mm.tools.report import Job, summarise


def test_a_group_named_all_is_not_averaged_with_the_whole_entry(tmp_path):
    job = Job(tmp_path, {}, {"test/q/accuracy": 0.5, "test/q/accuracy/all": 1.0}, {})
    assert {row.part: row.mean for row in summarise([job])} == {"all": 0.5, "'all'": 1.0}

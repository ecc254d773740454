from lit_mm.cli.compose import compose
from lit_mm.training.run.unfinished import Unfinished


def test_the_limits_of_the_feature_cache_and_the_audit_make_no_other_run():
    study = ["experiment=fewshot_base", "data.fewshot.novel=[dog]"]
    first = compose(study).settings
    record = Unfinished.of(first, first, None)
    limited = compose([*study, "model.feature_cache_gb=2", "++data.fewshot.near_copy_seconds=0"]).settings
    assert record.was_started_by(limited) and record.changes(limited) == []
    other = compose([*study, "++data.fewshot.seed=7"]).settings
    assert not record.was_started_by(other) and record.changes(other) == ["data.fewshot.seed"]


def test_a_record_that_lacks_a_newer_key_is_of_the_same_command():
    given = compose(["data=custom"]).settings
    record = Unfinished.of(given, given, None)
    del record.settings["model.compile"]
    assert record.was_started_by(given)
    assert not record.was_started_by(compose(["data=custom", "model.compile=true"]).settings)

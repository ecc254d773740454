from dataclasses import asdict

from lit_mm.cli.compose import compose
from lit_mm.training.run.unfinished import FILE, Unfinished
from tests.support import write_json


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


def test_a_record_of_version_1_is_of_the_same_command_though_defaults_have_changed(tmp_path):
    given = compose(["data=custom"]).settings
    record = asdict(Unfinished.of(given, given, None))
    for settings in (record["settings"], record["completed"]):
        settings |= {"data.max_length": "2048", "data.codec": '"plain"', "data.video": '"frames"'}
        del settings["data.truncate"], settings["data.own_prompts"]
    del record["not_compared"]
    write_json(tmp_path / FILE, record | {"version": 1})
    assert Unfinished.read(tmp_path).is_meant_by(given, given)
    other = compose(["data=custom", "data.batch_size=3"]).settings
    assert not Unfinished.read(tmp_path).is_meant_by(other, other)

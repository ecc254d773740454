"""What YAML makes of a slip, such as `images: 2017`, is refused by the key's name."""

import datetime
import inspect

import pytest

from lit_mm import Entry, Pipeline
from lit_mm.errors import ConfigError
from lit_mm.families.spec import tiny_spec
from lit_mm.pipeline.entry import entry_keys
from lit_mm.tasks import TASKS
from tests.support import chat, coco, picture, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
NUMBER, DATE, LIST = 2017, datetime.date(2020, 1, 1), [[7]]
TAKE_A_NUMBER = {
    *("weight", "repeat", "holdout", "limit", "max_new_tokens", "max_tiles", "frames", "fps", "max_named", "size"),
    *("n_references", "n_way", "k_shot", "n_query", "episodes", "instance_size", "max_objects", "mean", "std"),
    *("min_side", "cache_mb", "max_size", "slices"),
}
RIGHT = {
    "ignore": [LIST],  # Each item is taken as a text.
    "exclude": [LIST],  # A wrong key is a fault of the data.
    "group_by": [NUMBER, DATE],
    "report_by": [NUMBER, DATE],
    **{key: [NUMBER] for key in TAKE_A_NUMBER},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """By task, an entry that suits it."""
    folder = tmp_path_factory.mktemp("types")
    records = {
        ("caption", "pretrain", "ocr", "contrastive"): {"caption": "a"},
        ("chat",): chat("<image>q", "a"),
        ("vqa",): {"question": "q", "answer": "a"},
        ("extract",): {"ground_truth": '{"gt_parse": {"a": "b"}}'},
        ("preference",): {"prompt": "q", "chosen": "a", "rejected": "b"},
    }
    entries = dict.fromkeys(TASKS, coco(folder, {n: [(("cat", "dog")[n % 2], [4, 4, 30, 30])] for n in range(4)}))
    for tasks, record in records.items():
        path = write_json(folder / f"{tasks[0]}.json", [{"image": picture(folder / "a.png").name, **record}])
        entries |= {task: {"path": path} for task in tasks}
    return entries


def assert_refused(entry, keys):
    spec = tiny_spec()
    for key in sorted(keys):
        for value in (value for value in (NUMBER, DATE, LIST) if value not in RIGHT.get(key, ())):
            with pytest.raises(ConfigError, match=rf"\b{key}\b"):
                stage = "val" if key == "metrics" else "train"
                assert Pipeline(**{stage: {"e": {**entry, key: value}}}, processor=spec).entries


def test_each_key_of_an_entry(data):
    assert_refused(data["vqa"], entry_keys(with_task_options=False))
    with pytest.raises(ConfigError, match="task_options"):
        Entry("a", task_options=7)


@pytest.mark.parametrize("task", TASKS)
def test_each_option_of_a_task(task, data):
    assert_refused(
        {**data[task], "task": task}, set(inspect.signature(TASKS[task]).parameters) - {"stage", "references"}
    )


def test_a_number_still_names_a_field_and_a_split(tmp_path):
    record = {"image": picture(tmp_path / "a.png").name, "caption": "a", "2017": "x", "split": "1"}
    entry = {"path": write_json(tmp_path / "a.json", [record]), "report_by": 2017, "split": 1}
    assert Pipeline(val={"e": entry}, processor="tiny").entries["val"]

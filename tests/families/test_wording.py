"""Models are asked in their makers' words, unless the user has chosen others."""

import pytest

from tests.families.zoo import all_models
from tests.support import coco, module, picture, write_json

MODELS = all_models()
OBJECTS = {1: [("cat", [16, 6, 32, 36]), ("dog", [2, 2, 9, 9])]}


def prompts(name, entry, **options):
    processor, config = MODELS[name]()
    data = module(test={"a": entry}, processor=processor, model_config=config, **options)
    return [target.prompt for batch in data.test_dataloader()[0] for target in batch.targets]


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("paligemma", "detection", "detect cat ; dog"),
        ("paligemma", "rec", "detect the cat"),
        ("gemma4", "detection", "detect cat and dog"),
        ("qwen3_vl", "detection", "following categories: 'cat, dog'. Report bbox coordinates in JSON format."),
        ("qwen2_5_vl", "rec", "Locate the cat, output its bbox coordinates using JSON format."),
        ("internvl", "rec", "this sentence describes: <ref>the cat</ref>"),
    ],
)
def test_boxes_are_asked_for_in_the_makers_words(tmp_path, name, task, expected):
    assert prompts(name, coco(tmp_path, OBJECTS) | {"task": task})[0].endswith(expected)


@pytest.mark.parametrize(
    ("record", "task", "expected"),
    [
        ({"caption": "A box."}, "caption", "caption en"),
        ({"caption": "STOP"}, "ocr", "ocr"),
        ({"question": "What is it?", "answer": "A box."}, "vqa", "answer en What is it?"),
        ({"prefix": "caption de", "suffix": "Eine Kiste."}, "vqa", "caption de"),
        ({"prefix": "answer de Was ist das?", "suffix": "Eine Kiste."}, "vqa", "answer de Was ist das?"),
    ],
)
def test_paligemma_gets_the_prefix_of_each_task_once(tmp_path, record, task, expected):
    picture(tmp_path / "a.png", (40, 30), 1)
    path = write_json(tmp_path / "a.json", [{"image": "a.png", **record}])
    assert prompts("paligemma", {"path": path, "task": task}) == [expected]


def test_the_users_prompts_and_codec_keep_the_makers_words_out(tmp_path):
    entry = coco(tmp_path, OBJECTS) | {"task": "detection"}
    file = write_json(tmp_path / "prompts.json", {"detection": ["Show {categories}."]})
    assert prompts("paligemma", entry | {"prompts": ["Show {categories}."]}) == ["Show cat, dog."]
    assert prompts("paligemma", entry, prompts=file) == ["Show cat, dog."]
    for options in ({"codec": "plain"}, {"own_prompts": False}):
        assert prompts("paligemma", entry, **options) == prompts("gemma3", entry)

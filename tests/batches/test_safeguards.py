"""What holds whatever the task: hidden objects stay hidden, and no box is lost or spelt out without a word."""

import pytest
import torch
from PIL import Image, ImageDraw

from lit_mm import ModelSpec
from lit_mm.errors import LitMMWarning
from lit_mm.families.spec import tiny_tokenizer
from tests.support import answers, batches, chat, coco, jsonl, module, painted, supervised, write_json

pytestmark = pytest.mark.filterwarnings("ignore:the codec added")
LOCATED = "<loc0102><loc0010><loc0512><loc0204> block"


def batch_of(folder, answer, question="Where?", **options):
    """The red block is at the left edge of a wide image, where a centre crop would cut it off."""
    image = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(image).rectangle((2, 10, 39, 49), "red")
    image.save(folder / "a.png")
    data = module(test={"c": write_json(folder / "c.json", [chat(question, answer, image="a.png")])}, **options)
    (batch,) = data.test_dataloader()[0]
    return data, batch


def cropping(**options):
    return ModelSpec(template="chatml", image_size=100, fit="crop", **options)


@pytest.mark.parametrize(
    ("answer", "seen"),
    [
        ("A block.", None),
        ("[0.01,0.3,0.2,0.5]", (1, 30, 20, 50)),
        ('{"bbox_2d": [2, 10, 40, 50]}', (1, 30, 20, 50)),
        ('<point x="10" y="30">block</point>', (1, 30, 20, 50)),
        (LOCATED, (1, 10, 20, 50)),
    ],
)
def test_a_cropping_processor_keeps_in_view_what_written_boxes_point_at(tmp_path, answer, seen):
    found = painted(batch_of(tmp_path, answer, processor=cropping())[1].images[0])
    assert found == (seen and pytest.approx(seen, abs=1))


def test_written_location_tokens_are_whole_and_a_lone_one_stays_text(tmp_path):
    data, batch = batch_of(tmp_path, LOCATED, "What does <loc0001> mean?", codec="bins")
    tokens = data.tokenizer.convert_ids_to_tokens(batch.labels[0][batch.labels[0] != -100].tolist())
    assert tokens[:4] == ["<loc0102>", "<loc0010>", "<loc0512>", "<loc0204>"]
    assert supervised(data.tokenizer, batch.labels[0]) == [f"{LOCATED}<|im_end|>"]
    assert data.tokenizer.convert_tokens_to_ids("<loc0001>") not in batch.input_ids


def test_qwens_written_boxes_get_its_tokens_and_their_label_none(tmp_path):
    marks, tokenizer = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"], tiny_tokenizer()
    tokenizer.add_tokens(marks, special_tokens=True)
    answer = "{}the block{}{}(10,100),(200,500){}".format(*marks)
    _, batch = batch_of(tmp_path, answer, f"Is {marks[2]} a token?", processor=cropping(tokenizer=tokenizer))
    assert batch.labels[0][batch.labels[0] != -100].tolist() == tokenizer.encode(f"{answer}<|im_end|>")
    assert int((batch.input_ids == tokenizer.convert_tokens_to_ids(marks[2])).sum()) == 1


def test_a_users_task_cannot_show_a_hidden_object(tmp_path):
    entry = coco(tmp_path, {1: [("cat", [0, 0, 20, 20]), ("dog", [32, 16, 64, 48])]})
    shots = {"novel": ["dog"], "novel_in_base": "black_out"}
    theirs, ours = (
        batches(module(train={"a": {**entry, "task": task}}, fewshot=shots, batch_size=1), 1)[0].images
        for task in ("examples.new_task.Count", "detection")
    )
    assert torch.equal(theirs, ours) and theirs[0, :, 24:40, 28:46].max() == 0


def test_a_box_wholly_outside_its_image_is_named_and_counted_and_never_denied(tmp_path):
    inside, outside = ("cat", [0, 0, 20, 20]), ("cat", [70, 0, 90, 20])
    entry = coco(tmp_path, {1: [inside], 2: [outside], 3: [inside, outside]})
    named = r"wholly outside their image are left out \(2\)\. The first: .*\(instances2\.png\), cat at \[70"
    with pytest.warns(LitMMWarning, match=named):
        data = module(test={"a": entry}, run_dir=tmp_path)
    with pytest.warns(LitMMWarning, match=r"test\.a/2: the cat at \[70.0, 0.0, 90.0, 20.0\] lies outside the 64×48"):
        found = list(answers(data, data.test_dataloader()[0]))
    assert [(key, answer.count("[")) for key, _, answer in found] == [("a/1", 1), ("a/3", 1)]
    assert [line["key"] for line in jsonl(tmp_path / "skipped.jsonl")] == ["a/2"]

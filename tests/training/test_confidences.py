import contextlib
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lit_mm import Pipeline
from lit_mm.errors import LitMMWarning
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.models.recipes import Tiny
from lit_mm.results import Prediction, Target
from lit_mm.samples import Answer, Object
from lit_mm.text.codecs import CODECS, Codec, Group
from lit_mm.text.masking import Text
from lit_mm.training.evaluation.confidences import box_tokens, extracted, generated_with_log_probs
from lit_mm.training.evaluation.evaluator import Evaluation
from lit_mm.training.evaluation.outcomes import Outcome
from tests.support import coco, jsonl, picture, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
FRAME = {"to_original": ((1, 0, 0), (0, 1, 0), (0, 0, 1)), "input_size": (100, 100)}


def teacher_forced(model, inputs, new_ids, row):
    """Of one row, without its padding. Each row has one tile."""
    prompt = inputs["input_ids"][row][inputs["attention_mask"][row].bool()]
    ids = torch.cat([prompt, new_ids])[None]
    logits = model(input_ids=ids, pixel_values=inputs["pixel_values"][row : row + 1]).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, new_ids[:, None])[:, 0]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model that has half learnt the boxes of four images, with their pipeline and their batch."""
    images = {
        7: [("cat", [0, 0, 20, 20])],
        30: [("cat", [10, 10, 40, 40]), ("dog", [30, 0, 60, 20])],
        4: [("dog", [5, 20, 25, 45])],
        12: [("dog", [0, 0, 30, 30]), ("dog", [30, 20, 60, 45])],
    }
    entry, codec = coco(tmp_path_factory.mktemp("boxes"), images), {"name": "digits", "decimals": 1}
    pipeline = Pipeline(test={"e": entry}, processor="tiny", codec=codec, max_tiles=1, num_workers=0)
    (batch,) = pipeline.eval_loaders("test")["e"]
    torch.manual_seed(0)
    model = Tiny(language_layers=1).build()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(40):
        model(**batch.model_inputs()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().requires_grad_(False), pipeline, batch


@pytest.mark.parametrize("limit", [1, 9, 40])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"do_sample": True, "temperature": 0.7, "top_k": 3},
        {"num_beams": 3},
        {"num_beams": 3, "do_sample": True},
    ],
    ids=str,
)
def test_log_probabilities_are_those_of_a_teacher_forced_pass(taught, options, limit):
    model, pipeline, batch = taught
    inputs, own = batch.generation_inputs(), pipeline.generation_options("e") | {"max_new_tokens": limit}
    torch.manual_seed(0)
    ids, log_probs = generated_with_log_probs(model, **inputs, **own, **options)
    assert ids.shape == log_probs.shape
    for row, tokens in enumerate(ids.tolist()):
        end = next((at for at, token in enumerate(tokens) if token in own["eos_token_id"]), len(tokens))
        expected = teacher_forced(model, inputs, ids[row, :end], row)
        assert end and torch.allclose(log_probs[row, :end], expected, atol=1e-4)


def test_a_prediction_holds_the_confidences_of_a_teacher_forced_pass(taught, tmp_path):
    model, pipeline, batch = taught
    evaluation = Evaluation(pipeline, "test")
    outcomes = list(evaluation.outcomes(model, "e", batch, generate=True))
    evaluation.write(tmp_path, {"e": outcomes})
    lines = jsonl(tmp_path / "predictions/e.jsonl")
    assert {len(line["boxes"]) for line in lines} == {1, 2}
    for row, line in enumerate(lines):
        prompt_ends = batch.prompt_len[row][0]
        ids = pipeline.tokenizer.encode(line["prediction"], add_special_tokens=False)
        assert ids[0] == batch.input_ids[row, prompt_ends]
        log_probs = teacher_forced(model, batch.generation_inputs(), torch.tensor(ids), row).tolist()
        digits = [at for at, token in enumerate(ids) if pipeline.tokenizer.decode(token).isdigit()]
        ends = [at + 1 for at in digits[3::4]]
        expected = [math.exp(min(log_probs[start:end])) for start, end in zip([0, *ends], ends, strict=False)]
        assert [box["confidence"] for box in line["boxes"]] == pytest.approx(expected, abs=1e-4)


def test_a_compiled_model_gives_the_same_confidences(taught):
    model, pipeline, batch = taught
    compiled = torch.compile(model, backend="eager")
    arguments = batch.generation_inputs() | pipeline.generation_options("e")
    assert torch.equal(*(generated_with_log_probs(one, **arguments)[1] for one in (model, compiled)))

    class HandsOver(torch.nn.Module):
        generation_config = model.generation_config

        def generate(self, **arguments):
            return model.generate(**arguments)

    assert generated_with_log_probs(HandsOver(), **arguments)[1] is None


class Spaced(Codec):
    """A user's codec, with only the two methods that one needs."""

    def write(self, groups, size):
        return [Text(f"{g.label}:{' '.join(f'{v:.0f}' for v in shape)}|") for g in groups for shape in g.shapes]

    def scan(self, text, size, numbers):
        for label, _, values in (part.partition(":") for part in text.split("|")):
            yield label, tuple(map(float, values.split()))


@pytest.mark.parametrize(
    "codec",
    [
        *CODECS,
        {"name": "bins", "style": "florence"},
        {"name": "thousandths", "style": "internvl"},
        {"name": "thousandths", "style": "qwen2"},
        Spaced(),
    ],
    ids=lambda codec: type(codec).__name__ if isinstance(codec, Codec) else str(codec),
)
@pytest.mark.parametrize("thinks", [False, True])
def test_each_box_gets_the_tokens_of_its_own_numbers(codec, thinks):
    chat_format = ChatFormat(family_of("tiny"), codec=codec)
    boxes = [(10, 20, 50, 50), (10, 20, 50, 60), (0, 0, 100, 100)]

    def tokens(boxes):
        pieces = chat_format.codec.write([Group("cat", boxes[:2]), Group("dog", boxes[2:])], (100, 100))
        text = "".join(piece.text for piece in pieces)
        return chat_format.tokenizer.encode(f"<think>{text}</think>" * thinks + text, add_special_tokens=False)

    ids = tokens(boxes)
    answer_start = len(ids) - len(chat_format.tokenizer.encode(chat_format.family.text_of(ids).split("</think>")[-1]))
    places = list(box_tokens(chat_format, ids, Target("", answers=(Answer("a"),), **FRAME)))
    assert [place.start for place in places] == [answer_start, places[0].stop, places[1].stop]
    for number, place in enumerate(places[:2]):
        moved = tokens([(31.1, 42.2, 73.3, 84.4) if at == number else box for at, box in enumerate(boxes)])
        changed = [
            at for at, pair in enumerate(zip(ids, moved, strict=True)) if at >= answer_start and len({*pair}) > 1
        ]
        assert place.start <= changed[0] <= changed[-1] < place.stop
    assert not any(letter.isdigit() for letter in chat_format.family.text_of(ids[places[-1].stop :]))


def test_confidences_rank_the_boxes_unless_they_are_turned_off():
    cat, elsewhere = Object("cat", (0, 0, 10, 10)), Object("cat", (20, 20, 30, 30))
    said, truth = [Prediction("", (elsewhere, cat), confidences=(0.2, 0.9))], [Target("k", objects=(cat,))]
    assert MeanAveragePrecision()(said, truth)["map"] == pytest.approx(1)
    assert MeanAveragePrecision(confidences=False)(said, truth)["map"] == pytest.approx(0.5)


def noisy_outcomes(pipeline):
    """The true boxes, moved by chance and with some scores alike, and a box of no category."""
    rng = np.random.default_rng(0)
    for batch in pipeline.eval_loaders("test")["e"]:
        for number, target in zip(batch.numbers, batch.targets, strict=True):
            said = [Object(o.category.upper(), tuple(o.box + rng.normal(0, 2, 4))) for o in target.objects * 2]
            said += [Object("unicorn", (0, 0, 9, 9))]
            scores = tuple(rng.integers(1, 6, len(said)) / 5)
            yield Outcome(number, target, prediction=Prediction("", tuple(said), confidences=scores))


def by_pycocotools(truth, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(truth)
        evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return list(evaluation.stats[:2])


def written(folder, entry, **others):
    """Our mAP and mAP at 0.5, after the entry's files are written."""
    pipeline = Pipeline(test={"e": entry}, **others, processor="tiny", num_workers=0)
    evaluation, outcomes = Evaluation(pipeline, "test"), {"e": list(noisy_outcomes(pipeline))}
    evaluation.write(folder, outcomes)
    scores = evaluation.scores(outcomes, "test", "/")
    assert 0.05 < scores["test/e/map"] < scores["test/e/map_50"] < 1
    return pytest.approx([scores["test/e/map"], scores["test/e/map_50"]], abs=1e-9)


@pytest.mark.parametrize("image_id", [int, str])
def test_pycocotools_gives_our_map_from_the_results_and_the_datasets_own_file(tmp_path, image_id):
    keys = [image_id(key) for key in (905, 317, 442, 128, 660)]
    shapes = [(90, [2, 2, 20, 20], 0), (3, [30, 5, 25, 30], 0), (3, [5, 25, 20, 20], 1)]
    annotations = [
        {"image_id": key, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": crowd}
        for key in keys
        for category, box, crowd in shapes
    ]
    content = {
        "info": {},
        "images": [{"id": key, "file_name": picture(tmp_path / f"{key}.png", (64, 48)).name} for key in keys],
        "categories": [{"id": 90, "name": "Ant"}, {"id": 3, "name": "dog"}, {"id": 8, "name": "unseen"}],
        "annotations": [{"id": number, **item} for number, item in enumerate(annotations, 1)],
    }
    own = write_json(tmp_path / "instances.json", content)
    ours, results = written(tmp_path, {"path": str(own)}), tmp_path / "predictions/e.coco.json"
    assert by_pycocotools(own, results) == ours
    assert by_pycocotools(tmp_path / "predictions/e.coco_truth.json", results) == ours


def test_a_dataset_without_ids_gets_a_truth_file_that_gives_our_map(tmp_path):
    for number in range(5):
        picture(tmp_path / f"voc/JPEGImages/{number}.jpg", (64, 48), number)
        objects = "".join(
            f"<object><name>{name}</name><difficult>{hard}</difficult><bndbox><xmin>{x}</xmin><ymin>5</ymin>"
            f"<xmax>{x + 18}</xmax><ymax>30</ymax></bndbox></object>"
            for name, x, hard in (("cat", 2, 0), ("dog", 22, 0), ("dog", 42, 1))
        )
        (tmp_path / "voc/Annotations").mkdir(exist_ok=True)
        (tmp_path / f"voc/Annotations/{number}.xml").write_text(
            f"<annotation><filename>{number}.jpg</filename>{objects}</annotation>"
        )
    ours, truth = written(tmp_path, {"path": str(tmp_path / "voc")}), tmp_path / "predictions/e.coco_truth.json"
    assert by_pycocotools(truth, tmp_path / "predictions/e.coco.json") == ours
    assert json.loads(truth.read_text())["categories"] == [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]


def results_of(folder, stage, label, **arguments):
    """Of a model that gives one box with the label for each image."""
    pipeline = Pipeline(**arguments, processor="tiny", num_workers=0)
    said = Prediction("", (Object(label, (0, 0, 9, 9)),))
    targets = [target for batch in pipeline.eval_loaders(stage)["e"] for target in batch.targets]
    outcomes = [Outcome(number, target, prediction=said) for number, target in enumerate(targets)]
    Evaluation(pipeline, stage).write(folder, {"e": outcomes})
    return [
        (item["image_id"], item["category_id"]) for item in json.loads((folder / "predictions/e.coco.json").read_text())
    ]


@pytest.mark.parametrize("categories", [["cat"], []])
def test_images_without_labels_have_results(tmp_path, categories):
    entry = {
        "path": str(picture(tmp_path / "photos/a.png").parent),
        "task": {"name": "detection", "categories": categories},
    }
    assert results_of(tmp_path, "predict", "cat", predict={"e": entry}) == [(1, 1)]


def test_the_ids_of_a_file_in_another_encoding_are_kept(tmp_path):
    entry = coco(tmp_path, {70: [("cat", [0, 0, 20, 20]), ("crêpe", [0, 0, 20, 20])]})
    file = Path(entry["path"])
    file.write_text(json.dumps(json.loads(file.read_text()), ensure_ascii=False), encoding="cp1252")
    assert results_of(tmp_path, "test", "crêpe", test={"e": entry | {"encoding": "cp1252"}}) == [(70, 1)]


def test_ids_stay_when_training_has_a_category_that_the_test_file_lacks(tmp_path):
    box = [0, 0, 20, 20]
    train = {"e": coco(tmp_path, {1: [("cat", box), ("dog", box), ("ant", box)]}, "train")}
    test = {"e": coco(tmp_path, {70: [("cat", box), ("dog", box)]}, "test")}
    study = {"train": train, "test": test, "fewshot": {"phase": "novel", "novel": ["dog"], "k_shot": 1}}
    assert results_of(tmp_path, "test", "dog", **study) == [(70, 1)]
    assert results_of(tmp_path, "test", "ant", **study) == [(70, 2)]
    with pytest.warns(LitMMWarning, match="1 boxes have a label that is no category"):
        assert results_of(tmp_path, "test", "unicorn", **study) == []


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("stated", ["stored", "upright"])
def test_results_are_in_the_frame_of_the_datasets_own_boxes(data, tmp_path, orientation, stated):
    file = data / f"exif-orientation/Landscape_{orientation}.jpg"
    with Image.open(file) as image:
        width, height = (image if stated == "stored" else ImageOps.exif_transpose(image)).size
    box = [20, 40, 100, 210]
    content = {
        "images": [{"id": 5, "file_name": str(file), "width": width, "height": height}],
        "annotations": [{"image_id": 5, "category_id": 1, "bbox": box}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    pipeline = Pipeline(test={"e": str(write_json(tmp_path / "i.json", content))}, processor="tiny", num_workers=0)
    ((target,),) = (batch.targets for batch in pipeline.eval_loaders("test")["e"])
    assert (target.objects[0].box != (20, 40, 120, 250)) == (orientation > 4 and stated == "stored")
    Evaluation(pipeline, "test").write(tmp_path, {"e": [Outcome(0, target, prediction=Prediction("", target.objects))]})
    results, truth = (
        json.loads((tmp_path / f"predictions/e.{kind}.json").read_text()) for kind in ("coco", "coco_truth")
    )
    assert results[0]["bbox"] == truth["annotations"][0]["bbox"] == box


@pytest.mark.parametrize(("task", "ids"), [("fewshot_detection", [11, 12, 13]), ("rec", list(range(14, 26)))])
def test_several_questions_about_an_image_give_files_that_give_our_map(tmp_path, task, ids):
    objects = [("cat", [2, 2, 30, 40], {"sentences": ["a", "b"]}), ("dog", [30, 5, 60, 45], {"sentences": ["c", "d"]})]
    train, test = (coco(tmp_path, dict.fromkeys((11, 12, 13), objects), name) for name in ("train", "test"))
    ours = written(tmp_path, test | {"task": task, "metrics": ["map"]}, train={"t": train})
    truth = tmp_path / "predictions/e.coco_truth.json"
    assert by_pycocotools(truth, tmp_path / "predictions/e.coco.json") == ours
    assert [image["id"] for image in json.loads(truth.read_text())["images"]] == ids


def leaves_of(value, path=()):
    if not isinstance(value, dict | list):
        return [(".".join(map(str, path)), value if isinstance(value, str) else json.dumps(value).replace("null", ""))]
    pairs = value.items() if isinstance(value, dict) else enumerate(value, 1)
    return [leaf for name, item in pairs for leaf in leaves_of(item, (*path, name))]


NAMES = st.text('ab"{:,\\ é', min_size=1, max_size=3)
VALUES = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text('x"]},\\\n/€', max_size=5)
NESTED = st.recursive(VALUES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, NESTED, max_size=3), st.sampled_from([None, 2]), st.floats(0, 1))
def test_extracted_fields_are_the_leaves_of_the_json_and_a_cut_leaves_only_whole_ones(document, indent, share):
    text = f"Here: ```json\n{json.dumps(document, indent=indent, ensure_ascii=bool(indent))}\n``` [1]"

    def fields(text):
        ids = list(map(ord, text))
        return [found[:2] for found in extracted(lambda ids: "".join(map(chr, ids)), ids, [0.0] * len(ids))]

    assert fields(text) == leaves_of(document)
    before_the_cut = fields(text[: int(share * len(text))])
    assert before_the_cut == leaves_of(document)[: len(before_the_cut)]


def test_a_field_is_as_sure_as_the_least_likely_of_its_own_tokens():
    tokens = {'{"a":': 0.1, ' "1': 0.9, "2": 0.6, '",': 0.8, ' "b":': 0.2, " 7": 0.7, "}": 0.3}
    found = extracted(lambda ids: "".join(list(tokens)[at] for at in ids), list(range(7)), np.log([*tokens.values()]))
    assert list(found) == [("a", "12", pytest.approx(0.6)), ("b", "7", pytest.approx(0.7))]

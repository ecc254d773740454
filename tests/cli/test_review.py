"""`lit-mm review`, on one tiny run whose entries have several labels to a sample."""

import json
import shutil

import pytest
import torch

from lit_mm import MultimodalDataModule
from lit_mm.training.checkpoint.restoring import restore
from tests.released import cases
from tests.support import captions, chat, coco, command, jsonl, picture, refusal, train, write_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]

CAT, DOG, ODD = ("cat", [16, 24, 32, 36]), ("dog", [32, 36, 48, 48]), [48, 30, 64, 42]
MOVED = 5
"""The image whose cat is elsewhere. It lists its dog first, and an answer lists the cat first."""


def write_data(folder):
    """All labels of an entry are alike but for one, which a model can thus tell from the text alone."""
    boxes = coco(folder, {n: [DOG, ("cat", ODD) if n == MOVED else CAT] for n in range(12)})
    images = [{"id": n, "file_name": picture(folder / f"p{n}.png", seed=n).name} for n in range(12)]
    said = [(n, text) for n in range(12) for text in ("a red box", "a blue box")] + [(7, "zzz qqq")]
    annotations = [{"id": at, "image_id": n, "caption": text} for at, (n, text) in enumerate(said)]
    chats = [chat("one?", "no no" if n == 4 else "yes", "two?", "red", id=n) for n in range(12)]
    scored = captions(folder, 7, "scored")
    return {
        "train": {
            "boxes": {**boxes, "named": 0},
            "rec": {**boxes, "task": "rec"},
            "said": {"path": str(write_json(folder / "said.json", {"images": images, "annotations": annotations}))},
            "chats": {
                "path": str(write_json(folder / "chats.json", chats)),
                "holdout": 1,
                "group_by": "id",
                "overlap": "keep",
            },
        },
        "test": {"scored": {**scored, "max_new_tokens": 6}, "boxes": {**boxes, "limit": 2, "overlap": "keep"}},
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("review")
    data = write_data(folder / "data") | {"codec": {"name": "bins", "bins": 8}, "max_tiles": 1, "batch_size": 8}
    settings = [f"++data.{key}={cases.as_override(value)}" for key, value in data.items()]
    tiny = (
        "model.image_size=24",
        "model.width=32",
        "model.language_layers=1",
        "model.lr=0.01",
        "model.freeze=[vision]",
    )
    train(folder / "run", "data=custom", *settings, *tiny, "data.steps_per_epoch=100")
    return folder / "run"


def review(run, *arguments):
    file = run.parent / "review.json"
    printed = command("review", run, "--json", file, *arguments)
    return {**json.loads(file.read_text()), "printed": printed}


def texts(sample):
    return ["".join(answer["tokens"][:-1]).strip() for answer in sample["answers"]]


def test_by_default_val_and_test_entries_are_ranked_and_train_entries_are_pointed_to(run):
    found = review(run)
    assert found["version"] == 1 and (run / "review.html").is_file()
    assert [entry["entry"] for entry in found["entries"]] == ["val.chats", "test.scored", "test.boxes"]
    losses = [sample["loss"] for sample in found["samples"]]
    assert len(losses) == 1 + 7 + 2 and losses == sorted(losses, reverse=True)
    assert "--entry train.boxes" in found["printed"]
    tested = json.loads((run / "metrics.json").read_text())
    expected = pytest.approx({name: tested[f"test/scored/{name}"] for name in ("cider", "bleu4", "rouge_l")}, abs=1e-4)
    assert found["entries"][1]["scores"] == expected
    assert review(run, "--entry", "test.scored", "--generate", 1)["entries"][0]["scores"] == expected
    boxes = [sample for sample in found["samples"] if sample["entry"] == "test.boxes"]
    assert [one["verdict"] for one in boxes] == ["right" if one["scores"]["map_50"] == 1 else "wrong" for one in boxes]


def test_any_step_is_shown_with_its_samples_on_request(run, capsys):
    logged = next(line for line in jsonl(run / "steps.jsonl")[1:] if line["step"] == 7 and "keys" in line)
    found = review(run, "--entry", "val.chats", "--generate", 0, "--step", 7)
    [step] = [step for step in found["spikes"] if step["step"] == 7]
    assert sorted(one["key"] for one in step["samples"]) == sorted(key for row in logged["keys"] for key in row)
    assert "has no step 9999. Give one from 1 to" in refusal(capsys, "review", run, "--step", 9999)


def test_losses_are_those_of_the_models_own_logits_and_predictions_those_of_the_run(run):
    samples = {sample["key"]: sample for sample in review(run, "--entry", "test.scored")["samples"]}
    model = restore(run / "checkpoints/best.ckpt").model
    data = MultimodalDataModule.load_from_checkpoint(run / "checkpoints/best.ckpt", eval_batch_size=1)
    for batch in data.pipeline.eval_loaders("test")["scored"]:
        _, y, mask = batch.shifted()
        logits = model(**batch.model_inputs()).logits[:, :-1]
        expected = torch.nn.functional.cross_entropy(logits[mask], y[mask], reduction="none")
        sample = samples[batch.keys[0][0]]
        assert sample["answers"][0]["losses"] == pytest.approx(expected.tolist(), abs=1e-3)
        assert sample["loss"] == pytest.approx(float(expected.mean()), abs=1e-3)
        assert texts(sample) == sample["truths"] and {"cider", "rouge_l"} <= set(sample["scores"])
    written = {line["key"]: line["prediction"] for line in jsonl(run / "predictions/scored.jsonl")}
    assert {key: sample["prediction"] for key, sample in samples.items()} == written


def test_every_caption_is_scored_and_the_odd_one_puts_its_sample_first(run):
    first, *others = review(run, "--entry", "train.said", "--generate", 2)["samples"]
    assert (first["key"], first["truths"]) == ("said/7", ["zzz qqq"])
    assert texts(first) == ["a red box", "a blue box", "zzz qqq"]
    assert [sample["prediction"] is not None for sample in others] == [True] + [False] * 10


def test_a_wrong_earlier_round_is_the_one_that_is_shown_and_predicted(run):
    first = review(run, "--entry", "train.chats")["samples"][0]
    assert (first["key"], first["prompt"], first["truths"]) == ("chats/4", "one?", ["no no"])
    assert first["prediction"] == "yes" and [answer["prompt"] for answer in first["answers"]] == ["one?", "two?"]


@pytest.mark.parametrize("name", ["boxes", "rec"])
def test_a_moved_box_is_the_most_suspect_and_keeps_the_datasets_number_and_pixels(run, name):
    coarse = f"data.train.{name}.metrics=[{{name: iou_accuracy, threshold: 0.3}}]"  # There are only 8 bins.
    found = review(run, coarse, "--entry", f"train.{name}")
    first, worst = found["boxes"][0], found["samples"][0]
    assert len(found["boxes"]) == 24 and found["entries"][0]["can_judge"]
    assert (first["key"], first["number"], first["category"], first["box"]) == (f"{name}/{MOVED}", 1, "cat", ODD)
    assert worst["key"] == first["key"] and worst["badness"] == first["suspicion"]
    assert worst["predicted_boxes"][0]["box"] == pytest.approx(CAT[1], abs=4.01)  # Half of a bin.


def test_pairs_are_ranked_by_how_much_the_model_prefers_the_rejected_answer(run):
    sides = [("a red box", "zzz qqq"), ("zzz qqq", "a red box"), ("a blue box", "qqq")]
    records = [{"id": n, "image": f"p{n}.png", "chosen": a, "rejected": b} for n, (a, b) in enumerate(sides)]
    entry = f"{{path: {write_json(run.parent / 'data/pairs.json', records)}, task: preference}}"
    first, *others = review(run, f"data.val.pairs={entry}", "--entry", "val.pairs")["samples"]
    assert (first["key"], first["truths"], first["rejected"]) == ("pairs/1", ["zzz qqq"], "a red box")
    assert texts(first) == list(sides[1]) and [answer["role"] for answer in first["answers"]] == ["chosen", "rejected"]
    assert [one["verdict"] for one in (first, *others)] == ["wrong", "right", "right"]
    assert first["badness"] > 0 > others[0]["badness"] and first["prediction"].endswith("box")


def test_a_moved_run_and_a_moved_dataset_with_a_bad_sample_are_reviewed(run, tmp_path, capsys):
    moved, data = shutil.copytree(run, tmp_path / "moved"), shutil.copytree(run.parent / "data", tmp_path / "data")
    (data / "p2.png").write_bytes(b"no image")
    (moved / ".unfinished.json").write_text("{}")
    before = {path: path.read_bytes() for path in data.rglob("*.*")}
    found = review(
        moved, f"data.train.said.path={data / 'said.json'}", "++data.train.said.exclude=[7]", "--entry", "train.said"
    )
    (entry,) = found["entries"]
    assert (entry["excluded"], [bad["key"] for bad in entry["skipped"]]) == (["7"], ["said/2"])
    assert len(found["samples"]) == 10 and "has not ended" in found["notes"][0]
    assert {path: path.read_bytes() for path in data.rglob("*.*")} == before
    assert "data.STAGE.NAME.path=PATH" in refusal(capsys, "review", moved, "data.train.said.path=gone.json")


def test_mistakes_on_the_command_line_are_refused_with_the_fix(run, capsys):
    assert "Did you mean 'train.boxes'" in refusal(capsys, "review", run, "--entry", "train.box")
    assert f"such as {run}" in refusal(capsys, "review", run.parent)
    assert "has no checkpoints/last.ckpt" in refusal(capsys, "review", run / "predictions")
    assert "Only data.KEY=VALUE" in refusal(capsys, "review", run, "model.lr=1")
    assert "Give another with --json" in refusal(capsys, "review", run, "--json", run)
    assert "pass --trust" in refusal(capsys, "review", run, "data.train.said.task=mine.Task")


@pytest.mark.parametrize(
    ("case", "entry"),
    [("fewshot", "train.shapes"), ("lora", "test.questions"), ("video", "train.clips"), ("grouped", "train.boxes")],
)
def test_runs_of_the_first_release_are_reviewed(case, entry, tmp_path):
    folder = cases.unpack_checkpoint(case, cases.copy_inputs(tmp_path)).parents[1]
    found = review(folder, "--entry", entry, "--generate", 4 if case == "lora" else 1)
    assert found["step"] == cases.STOP_STEP and all(sample["images"] for sample in found["samples"])
    if case == "fewshot":
        shots = cases.recorded(case, "novel_sample_dict.details")["shots"]
        expected = [(f"shapes/{key}", box) for own in shots.values() for key, boxes in own.items() for box in boxes]
        assert sorted((box["key"], box["box"]) for box in found["boxes"]) == sorted(expected)
    if case == "lora":
        released = {
            line["key"]: line["prediction"] for line in cases.recorded(case, "score")["predictions"]["questions"]
        }
        assert {sample["key"]: sample["prediction"] for sample in found["samples"]} == released


@pytest.mark.parametrize("flag", ["--json", "--out"])
def test_a_dataset_or_a_page_of_the_users_is_not_overwritten_by_a_review(run, flag, capsys):
    (page := run.parent / "mine.html").write_text("<!doctype html>\n<title>My review</title>")
    for file in (run.parent / "data/chats.json", page):
        before = file.read_bytes()
        assert "did not write it" in refusal(capsys, "review", run, flag, file)
        assert file.read_bytes() == before

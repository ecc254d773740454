"""Batches of preference pairs."""

import random
from itertools import islice

import pytest
import torch
from PIL import Image

from lit_mm import ModelSpec, Pipeline
from lit_mm.conversation import Boxes, Conversation, assistant, picture_of, user
from lit_mm.errors import ConfigError, DataError, LitMMWarning
from lit_mm.pipeline.pipeline import Process
from tests.families.zoo import all_models
from tests.support import assert_same_batches, captions, coco, command, keys_of, picture, supervised, write_json


def entry_of(folder, records, size=(40, 30), **keys):
    """With an image of its own for each record, and the keys "0", "1", ..."""
    rows = [
        {"id": n, "image": picture(folder / f"{n}.png", size, seed=n).name, **record}
        for n, record in enumerate(records)
    ]
    return {"path": str(write_json(folder / "pairs.jsonl", rows)), "task": "preference", **keys}


def varied(count):
    return [
        {"prompt": "What?", "chosen": "red" + " box" * (n * 7 % 11), "rejected": "blue" + " box" * (n * 5 % 13)}
        for n in range(count)
    ]


def pipeline_of(**options):
    return Pipeline(**{"processor": "tiny", "num_workers": 0, **options})


def answers_in(pipeline, side):
    return [text for labels in side.labels for text in supervised(pipeline.chat_format.family.tokenizer, labels)]


def assert_one_prompt(batch):
    assert batch.chosen.prompt_len == batch.rejected.prompt_len
    for row, (start,) in enumerate(batch.chosen.prompt_len):
        assert batch.chosen.input_ids[row, :start].equal(batch.rejected.input_ids[row, :start])
        for side in (batch.chosen, batch.rejected):
            assert (side.labels[row, :start] == -100).all() and side.labels[row, start] != -100


@pytest.mark.parametrize("model", ["smolvlm", "qwen2_5_vl"])
def test_ids_masks_and_pixels_are_those_of_trls_collator(tmp_path, request, model):
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    processor, config = (
        (request.getfixturevalue("smol_processor"), None) if model == "smolvlm" else all_models()[model]()
    )

    def turns(*texts, first=0):
        return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts, first)]

    records = [
        {"prompt": turns(*asked), "chosen": turns(chosen, first=1), "rejected": turns(rejected, first=1)}
        for asked, chosen, rejected in (
            (["How many?"], "2 boxes.", "There are three red boxes."),
            (["What is it?", "A box.", "Its colour?"], "It is plainly red.", "It is blue."),
        )
    ]
    entry = entry_of(tmp_path, records, (112, 84))
    pipeline = pipeline_of(val={"a": entry}, processor=processor, model_config=config, exact_pixels=True)
    (batch,) = pipeline.eval_loaders("val")["a"]
    examples = [{**record, "images": [Image.open(tmp_path / f"{n}.png")]} for n, record in enumerate(records)]
    theirs = DataCollatorForVisionPreference(processor)(examples)
    rows = [(side, row) for side in (batch.chosen, batch.rejected) for row in range(2)]
    for (side, row), ids, seen, answer in zip(
        rows, theirs["input_ids"], theirs["attention_mask"].bool(), theirs["completion_mask"].bool(), strict=True
    ):
        assert side.input_ids[row][side.attention_mask[row].bool()].equal(ids[seen])
        # TRL also counts the newline that the template writes after the end token.
        assert processor.tokenizer.decode(ids[answer][-1:]) == "\n"
        assert (side.labels[row] != -100).nonzero().equal(answer.nonzero()[:-1])
    ours = torch.cat([side.model_inputs()["pixel_values"].flatten() for side in (batch.chosen, batch.rejected)])
    assert torch.allclose(ours, theirs["pixel_values"].flatten(), atol=1e-5)


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("stage", ["train", "val"])
def test_no_max_length_makes_the_prompts_differ_or_cuts_an_answer_that_a_shorter_prompt_would_spare(tmp_path, stage):
    rng = random.Random(0)

    def words(start):
        return start + " box" * rng.choice([0, 3, 20, 60])

    records = [
        {
            "history": [[words("Is"), words("A")] for _ in range(rng.randrange(3))],
            "query": "What?",
            "response": words("red"),
            "rejected_response": words("blue"),
        }
        for _ in range(24)
    ]
    entry, prompts, cut = entry_of(tmp_path, records, (200, 200), augment=True), set(), 0
    cutting = {"truncate": True, "image_tokens": 4, "on_error": "raise"}
    for max_length in (40, 64, 110, 400):
        spec = ModelSpec(template="chatml", image_size=32, tokens_per_tile=4, max_tiles=4)
        pipeline = pipeline_of(**{stage: {"a": entry}}, processor=spec, max_length=max_length, **cutting)
        for batch in pipeline.train_loader() if stage == "train" else pipeline.eval_loaders("val")["a"]:
            assert_one_prompt(batch)
            for side, field in ((batch.chosen, "response"), (batch.rejected, "rejected_response")):
                assert stage == "val" or max(length for (length,) in side.lengths) <= max_length
                for row, ((key,), answer) in enumerate(zip(side.keys, answers_in(pipeline, side), strict=True)):
                    whole = records[int(key[2:])][field] + "<|im_end|>"
                    assert whole.startswith(answer) and (answer == whole or key in batch.truncated)
                    if answer != whole and stage == "train":
                        assert side.num_image_chunks[row] == 1 and side.prompt_len[row][0] < 24
                    cut += answer != whole
                    prompts.add((key, side.prompt_len[row][0]))
    if stage == "train":
        assert cut > 10 and len(prompts) > len(records) + 10
    else:
        assert cut == 0 and len(prompts) == len(records)


def test_answers_that_differ_only_beyond_the_cut_are_a_bad_sample(tmp_path):
    entry = entry_of(tmp_path, [{"prompt": "?", "chosen": "box " * 60 + "red", "rejected": "box " * 60 + "blue"}])
    with pytest.raises(DataError, match="differ only beyond max_length=40"):
        list(pipeline_of(train={"a": entry}, max_length=40, truncate=True, error_budget=1).train_loader())


def test_white_space_or_a_thought_before_one_answer_belongs_to_that_answer(tmp_path):
    thinking = [{"role": "assistant", "content": "red", "reasoning_content": "a box"}]
    records = [{"prompt": "?", "chosen": chosen, "rejected": "blue"} for chosen in ("\nred", thinking)]
    pipeline = pipeline_of(val={"a": entry_of(tmp_path, records)}, on_error="raise")
    (batch,) = pipeline.eval_loaders("val")["a"]
    assert_one_prompt(batch)
    assert "a box" in answers_in(pipeline, batch.chosen)[1] and batch.targets[0].rejected == "blue"


class Located:
    """A task of a user's own, in which only the rejected answer can speak of a side."""

    needs, batch_kind = ("objects",), "preference"

    def __init__(self, words=""):
        self.words = words

    def __call__(self, sample, rng):
        right, wrong = (Boxes((item,)) for item in sample.objects)
        return Conversation(user(picture_of(sample), "?"), assistant(right), rejected=assistant(self.words, wrong))


def test_one_augmentation_suits_the_boxes_and_words_of_both_answers(tmp_path):
    entry = coco(tmp_path, {1: [("a", [20, 16, 30, 30]), ("b", [56, 0, 64, 8])]})

    def sides_of_the_rejected_box(words):
        task = {"name": f"{__name__}.Located", "words": words}
        pipeline = pipeline_of(train={"a": {**entry, "task": task, "augment": "objects"}}, batch_size=24)
        written = answers_in(pipeline, next(iter(pipeline.train_loader())).rejected)
        assert len(set(written)) > 5
        return {float(text.partition("[")[2].split(",")[0]) > 0.5 for text in written}

    assert sides_of_the_rejected_box("") == {True, False} and sides_of_the_rejected_box("on the right ") == {True}


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 96}, {"group_by_length": True}], ids=str)
def test_a_resume_with_workers_gives_the_same_pairs(tmp_path, options):
    options = {"train": {"a": entry_of(tmp_path, varied(24), augment=True)}, "batch_size": 2, **options}
    whole, stopped = pipeline_of(**options), pipeline_of(**options)
    expected, first = list(islice(whole.train_loader(), 3)), next(iter(stopped.train_loader()))
    resumed = pipeline_of(**options, num_workers=1)
    resumed.load_state_dict(stopped.state_dict())
    found = [first, *islice(resumed.train_loader(), 2)]
    for side in ("chosen", "rejected"):
        assert_same_batches(*([getattr(batch, side) for batch in batches] for batches in (expected, found)))
        for batch in found:
            texts = [varied(24)[int(key[2:])][side] + "<|im_end|>" for key in keys_of([batch])]
            assert answers_in(whole, getattr(batch, side)) == texts and batch.loss_terms() == len(texts)
            assert batch.rejected.images is batch.chosen.images
            assert getattr(batch, side).input_ids.shape[1] <= options.get("max_length", 48)
    assert (len(keys_of(found)) > 6) == ("packing" in options)


def test_tiles_are_moved_once_and_resized_once_on_the_device(tmp_path):
    options = {"val": {"a": entry_of(tmp_path, varied(2))}, "processor": ModelSpec(template="chatml")}
    (early,), (late,) = (
        pipeline_of(**options, resize_on_device=on, exact_pixels=False).eval_loaders("val")["a"] for on in (False, True)
    )
    moved = early.to("meta")
    assert moved.rejected.labels.is_meta and moved.chosen.images.is_meta and early.rejected.images.is_cpu
    late = late.to("cpu")
    assert late.chosen.sources is not None and late.rejected.sources is None
    assert late.rejected.images is late.chosen.images and moved.rejected.images is moved.chosen.images
    assert (late.rejected.images.int() - early.rejected.images.int()).abs().float().mean() < 1


def test_ranks_share_the_evaluation_and_a_rank_with_only_text_runs_the_tower_on_both_sides(tmp_path):
    records = [*varied(4), {"prompt": "?", "chosen": "red", "rejected": "red"}]
    text = {"path": str(write_json(tmp_path / "text.jsonl", varied(8))), "task": "preference"}
    pipeline = pipeline_of(train={"text": text}, val={"a": entry_of(tmp_path, records)}, batch_size=2)
    with pytest.warns(LitMMWarning, match=r"val\.a/4: the chosen and the rejected answer are the same"):
        found = [batch for rank in (0, 1) for batch in pipeline.eval_loaders("val", Process(rank, 2))["a"]]
    assert keys_of(found) == ["a/0", "a/1", "a/2", "a/3"] and [batch.weight for batch in found] == [1, 0, 1, 0]
    assert found[1].chosen.loss_terms() == found[1].rejected.loss_terms() == 1 and not found[1].targets
    assert (found[0].targets[0].answers[0].text, found[0].targets[0].rejected) == ("red", "blue")
    batch = next(iter(pipeline.train_loader(process=Process(0, 2))))
    image_tokens = [int((side.image_pos_index >= 0).sum()) for side in (batch.chosen, batch.rejected)]
    assert image_tokens[0] == image_tokens[1] > 0 and len(batch.rejected.images) == 1


def test_what_cannot_work_is_refused_with_the_fix(tmp_path):
    entry = entry_of(tmp_path, varied(2))
    for cause, options in {
        "a preference entry cannot share a loader with conversation": {
            "train": {"a": entry, "b": captions(tmp_path, 2)}
        },
        "nothing to predict. Make it a test entry": {"predict": {"a": entry}},
        "prompts of their own. Remove it": {"train": {"a": {**entry, "prompt": "Well?"}}},
        "unknown key 'supervise'": {"train": {"a": {**entry, "supervise": "last"}}},
    }.items():
        with pytest.raises(ConfigError, match=cause):
            pipeline_of(**options)


def test_holdout_keeps_the_pairs_of_an_image_together(data):
    entry = {"path": data / "sugar-crepe", "images": data / "coco/val2017", "task": "preference", "holdout": 0.3}
    datasets = pipeline_of(train={"a": {**entry, "ignore": ["LICENSE", "SOURCE.txt"]}}).datasets
    train, val = (
        [of.index[row].image.name for row in of.rows.tolist()] for of in (datasets["train"]["a"], datasets["val"]["a"])
    )
    assert len(train) + len(val) == 305 and len(set(val)) < len(val) and not set(train) & set(val)


def test_holdout_keeps_the_pairs_of_a_prompt_without_an_image_together(tmp_path):
    records = [{"prompt": f"What is {n % 10}?", "chosen": f"red {n}", "rejected": "blue"} for n in range(60)]
    entry = {"path": str(write_json(tmp_path / "text.jsonl", records)), "task": "preference", "holdout": 15}
    datasets = pipeline_of(train={"a": entry}).datasets
    train, val = (
        {of.index[row].turns[0].text for row in of.rows.tolist()}
        for of in (datasets["train"]["a"], datasets["val"]["a"])
    )
    assert (len(train), len(val)) == (7, 3) and not train & val


@pytest.mark.slow
def test_check_names_bad_pairs_and_preview_shows_both_answers(tmp_path, capsys):
    entry = entry_of(tmp_path, [*varied(3), {"prompt": "?", "chosen": "red", "rejected": "red"}])
    overrides = "data=custom", f"+data.train.a.path={entry['path']}", "+data.train.a.task=preference"
    with pytest.raises(SystemExit):
        command("check", *overrides, "--json", tmp_path / "faults.json")
    assert '"same answers"' in (tmp_path / "faults.json").read_text()
    printed = command("preview", *overrides, f"out={tmp_path / 'page.html'}")
    page = (tmp_path / "page.html").read_text()
    assert "48 samples" in printed and "48 samples" in page
    assert page.count("<article") == page.count("[chosen]\n<mark>red") == page.count("[rejected]\n<mark>blue") == 48


def test_a_pairs_card_has_the_prompt_once_and_the_boxes_of_both_answers(tmp_path):
    entry = coco(tmp_path, {1: [("a", [20, 16, 30, 30]), ("b", [56, 0, 64, 8])]})
    pipeline = pipeline_of(val={"a": {**entry, "task": f"{__name__}.Located"}})
    (batch,) = pipeline.eval_loaders("val")["a"]
    (card,) = pipeline.entry("a", "val").producer.cards(batch)
    (_, right), (label, wrong) = card.figures[0].shapes
    assert label.startswith("rejected") and right[0] < wrong[0]
    assert "".join(text for text, _ in card.spans).count("?") == 1
    assert card.tokens + card.padding == batch.chosen.input_ids.numel() + batch.rejected.input_ids.numel()

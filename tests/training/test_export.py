"""An export, used by its model card's own lines, gives the model what the test run gave it."""

import re
import warnings

import pytest
import torch
from transformers import AutoProcessor

from lit_mm import migrations
from lit_mm.errors import LitMMWarning
from lit_mm.families.registry import kind_for
from lit_mm.families.spec import tiny_spec
from lit_mm.models.recipes import Pretrained, Tiny
from lit_mm.training.checkpoint.record import Lesson
from lit_mm.training.checkpoint.restoring import Restored
from lit_mm.training.export.exporting import save_export
from lit_mm.training.export.processor import lesson_of
from tests.families.zoo import all_models, built, saved
from tests.support import SMOLVLM, coco, command, from_hub, jsonl, module, picture, train, write_json

TASKS = ("caption", "detection", "ocr", "extract")
WITHOUT_A_CAP = ("generic", "llava_next", "llava_onevision")
WITHOUT_PADDING = ("llava_next", "llava_onevision", "perception_lm")
"""The families for which the card has no such lines."""


def lessons_of_version_1(train):
    record = {"version": 1, "model": {}, "data": {"train": train, "max_tiles": 2, "seed": 0}}
    lessons = migrations.checkpoint({"lit_mm": record, "MultimodalDataModule": {"stream": None}})["lit_mm"]["lessons"]
    return {name: Lesson(**values) for name, values in lessons.items()}


def card_of(folder):
    """What the card's lines define. They name nothing of lit_mm."""
    (code,) = re.findall(r"^```python\n(.*?)^```", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    assert "lit_mm" not in code
    names = {}
    exec(code.replace('FOLDER = "."', f"FOLDER = {str(folder)!r}"), names)
    return names


def entries(folder, sizes=((150, 100), (90, 170), (70, 333), (211, 190))):
    """One sample for each task, each of another shape."""
    found = {}
    for task, size in zip(TASKS, sizes, strict=True):
        if task == "detection":
            found[task] = coco(folder, {1: [("cat", [5, 8, 40, 60])]}, size=size)
            continue
        answer = {"ground_truth": '{"gt_parse": {"total": "5"}}'} if task == "extract" else {"caption": "a red box"}
        record = {"image": picture(folder / f"{task}.png", size).name, **answer}
        found[task] = {"path": str(write_json(folder / f"{task}.jsonl", [record])), "task": task}
    return found


def exported(folder, model, given, **options):
    """The DataModule of a run on the `given` entries, and what the export of its model says."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LitMMWarning)
        data = module(train=given, test=given, exact_pixels=True, pad_to=1, **options)
    lessons = {name: lesson_of(entry) for name, entry in data.pipeline.entries["train"].items()}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        save_export(Restored(model, data.pipeline.chat_format, None, vars(data.options), lessons), folder)
    return data, " ".join(str(one.message) for one in said if one.category is LitMMWarning)


def paired_inputs(data, card):
    """For each test entry: its name, our inputs, and the card's."""
    for name, (batch,) in zip(data.names("test"), data.test_dataloader(), strict=True):
        (target,) = batch.targets
        assert target.prompt in card["TASKS"][name]["prompts"]
        yield name, batch.generation_inputs(), card["inputs_for"](target.image, name, target.prompt)


@torch.no_grad()
def assert_same_inputs(data, model, folder, but=()):
    card = card_of(folder)
    for name, ours, theirs in paired_inputs(data, card):
        if name in but:
            continue
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name
        pixels = theirs["pixel_values"].flatten()
        torch.testing.assert_close(pixels, ours["pixel_values"].flatten(), atol=1e-5, rtol=0, msg=name)
        greedy = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        logits = card["model"].generate(**theirs, **greedy).logits, model.generate(**ours, **greedy).logits
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0, msg=name)


def from_zoo(name):
    processor, config = all_models()[name]()
    return built(config), {"processor": processor, "model_config": config}


@pytest.mark.slow
@pytest.mark.parametrize("name", all_models())
def test_every_model_gets_the_inputs_of_its_test_run_or_export_says_where_not(name, tmp_path):
    model, options = from_zoo(name)
    # As a run does: transformers may load a tokenizer as another class than it was saved from.
    options["processor"] = AutoProcessor.from_pretrained(saved(name, tmp_path / "base"))
    family = kind_for(options["processor"], options["model_config"]).name
    cap = None if family in WITHOUT_A_CAP else 2
    data, said = exported(tmp_path / "out", model, entries(tmp_path), max_tiles=cap, **options)
    differing = set(re.findall(r"differs from training on (\w+):", said))
    assert differing == ({"ocr", "extract"} if family in WITHOUT_PADDING else set())
    assert_same_inputs(data, model, tmp_path / "out", but=differing)


@pytest.mark.parametrize("caps", [(1, 1, 1, 1), (None, 4, 1, 3)])
def test_each_entry_keeps_its_own_max_tiles(caps, tmp_path):
    model, options = from_zoo("idefics3")
    given = {
        name: {**entry, "max_tiles": cap} for (name, entry), cap in zip(entries(tmp_path).items(), caps, strict=True)
    }
    data, said = exported(tmp_path / "out", model, given, max_tiles=1, **options)
    assert_same_inputs(data, model, tmp_path / "out")
    assert ("max_tiles=4" in said) == (4 in caps) and "max_tiles=1" not in said
    assert "the padding of ocr, " in said and "differs" not in said


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma4"])
def test_a_cap_that_the_processor_can_express_needs_no_lines(name, tmp_path):
    model, options = from_zoo(name)
    images = options["processor"].image_processor
    if name == "gemma4":
        images.max_soft_tokens = 280
    else:
        images.size = type(images.size)(shortest_edge=56 * 56, longest_edge=28 * 28 * 1000)
    given = {"caption": entries(tmp_path, [(700, 500)] * 4)["caption"]}
    data, said = exported(tmp_path / "out", model, given, max_tiles=1, **options)
    card = card_of(tmp_path / "out")
    assert not said and set(card["TASKS"]["caption"]) == {"task", "prompts"}
    ((_, ours, theirs),) = paired_inputs(data, card)
    assert theirs["input_ids"].tolist() == ours["input_ids"].tolist()
    assert 100 < (ours["input_ids"] == data.pipeline.chat_format.image_id).sum() <= 256


def test_an_entrys_own_template_and_an_opening_that_differs_from_training_are_in_the_card(tmp_path):
    thinking = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\nFirst, ' }}{% endif %}"
    )
    given, recipe = entries(tmp_path), Tiny(fit="crop")
    given["caption"]["template"], given["ocr"]["template"] = "vicuna_v1.1", thinking
    model = recipe.build().eval()
    data, said = exported(tmp_path / "out", model, given, processor=recipe.processor)
    assert "the chat template of caption" in said and "the words before an answer" in said
    card = card_of(tmp_path / "out")
    for name, ours, theirs in paired_inputs(data, card):
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name


def test_what_no_lines_reproduce_is_said_by_export_and_in_the_card(tmp_path):
    _, said = exported(tmp_path / "out", Tiny().build(), entries(tmp_path), processor=tiny_spec(), max_tiles=4)
    for text in (said, (tmp_path / "out/README.md").read_text()):
        assert "caption: the processor tiles as it does by itself, not by max_tiles=4" in text
        assert "ocr: training fitted each page" in text


def test_a_checkpoint_without_lessons_gives_those_that_its_settings_name(tmp_path):
    given = entries(tmp_path)
    given["ocr"] |= {"prompt": "Read.", "max_tiles": 3}
    data = module(train=given, max_tiles=2)
    found = lessons_of_version_1(given)
    assert found.pop("detection").task is None
    assert found == {name: lesson_of(data.pipeline.entries["train"][name]) for name in found}
    gone = {"a": {**given["caption"], "template": str(tmp_path / "gone.jinja")}}
    assert lessons_of_version_1(gone)["a"].task is None


def real_entries(data):
    coco, sample = data / "coco/annotations", {"limit": 1, "max_new_tokens": 8, "overlap": "keep"}
    return {
        "caption": {"path": str(coco / "captions_val2017.json"), **sample},
        "detection": {"path": str(coco / "instances_val2017.json"), **sample},
        **{task: {"path": str(data / "sroie"), "task": task, **sample} for task in ("ocr", "extract")},
    }


@pytest.mark.slow
def test_a_smolvlm_export_gives_the_ids_and_the_greedy_answers_of_the_test_run(data, smol_processor, tmp_path):
    given = real_entries(data)
    overrides = [
        f"+data.{stage}.{name}.{key}={value}"
        for stage in ("train", "test")
        for name, entry in given.items()
        for key, value in entry.items()
    ]
    run = ["model=smolvlm", f"model.name={SMOLVLM}", "model.freeze=[vision,language]", "trainer.max_steps=1"]
    inputs = ["model.tile_size=128", "data=custom", "data.max_tiles=1", "data.exact_pixels=true", "data.batch_size=1"]
    train(tmp_path / "run", *run, *inputs, *overrides)
    with pytest.warns(LitMMWarning, match="cannot express the padding of ocr, the padding of extract"):
        command("export", tmp_path / "run/checkpoints/last.ckpt", tmp_path / "out", "--dtype", "float32")

    card = card_of(tmp_path / "out")
    tested = module(
        train=given, test=given, processor=Pretrained(SMOLVLM, tile_size=128).processor, max_tiles=1, pad_to=1
    )
    for (name, ours, theirs), (batch,) in zip(paired_inputs(tested, card), tested.test_dataloader(), strict=True):
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name
        (line,), (target,) = jsonl(tmp_path / f"run/predictions/{name}.jsonl"), batch.targets
        answer = card["ask"](target.image, name, target.prompt, max_new_tokens=8)
        assert answer.partition("<end_of_utterance>")[0].strip() == line["prediction"] != "", name


@pytest.mark.slow
def test_smolvlms_processor_gives_the_ids_and_pixels_of_a_run_with_several_tiles(data, tmp_path):
    model, _ = from_zoo("idefics3")  # No weights are run.
    processor = from_hub("AutoProcessor", SMOLVLM)
    tested, _ = exported(tmp_path / "out", model, real_entries(data), processor=processor, max_tiles=4)
    for name, ours, theirs in paired_inputs(tested, card_of(tmp_path / "out")):
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name
        assert 2 < ours["pixel_values"].shape[1] <= 5
        torch.testing.assert_close(theirs["pixel_values"], ours["pixel_values"], atol=1e-5, rtol=0, msg=name)

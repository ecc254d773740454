"""An export, in plain transformers, gives the model what the test run gave it."""

import math
import re
import warnings
from dataclasses import replace

import pytest
import torch
from transformers import AutoProcessor, pipeline
from transformers.pipelines.image_text_to_text import Chat

from lit_mm import migrations
from lit_mm.errors import LitMMWarning
from lit_mm.families.registry import kind_for
from lit_mm.families.spec import tiny_spec
from lit_mm.models.recipes import Tiny
from lit_mm.training.checkpoint.record import Lesson
from lit_mm.training.checkpoint.restoring import Restored
from lit_mm.training.export.exporting import save_export
from lit_mm.training.export.processor import lesson_of
from tests.families.zoo import all_models, built, saved
from tests.support import SMOLVLM, coco, command, from_hub, jsonl, module, picture, train, write_json

TASKS = ("caption", "detection", "ocr", "extract")
WITHOUT_A_CAP = ("generic", "llava_next", "llava_onevision")
"""The families whose processors have no such setting."""


def lessons_of_version_1(train):
    record = {"version": 1, "model": {}, "data": {"train": train, "max_tiles": 2, "seed": 0}}
    lessons = migrations.checkpoint({"lit_mm": record, "MultimodalDataModule": {"stream": None}})["lit_mm"]["lessons"]
    return {name: Lesson(**values) for name, values in lessons.items()}


def card_of(folder):
    """What the card's lines define. They name nothing of lit_mm."""
    code = "".join(re.findall(r"^```python\n(.*?)^```", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE))
    assert "lit_mm" not in code
    names = {}
    exec(code.replace('FOLDER = "."', f"FOLDER = {str(folder)!r}"), names)
    return names


def inputs_for(pipe, image, prompt):
    """What transformers' pipeline gives its model."""
    content = [{"type": "image", "image": str(image)}, {"type": "text", "text": prompt}]
    inputs = pipe.preprocess(Chat([{"role": "user", "content": content}]))
    del inputs["text"]
    return inputs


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
        data = module(train=given, test=given, pad_to=1, **options)
    lessons = {name: lesson_of(entry) for name, entry in data.pipeline.entries["train"].items()}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        save_export(Restored(model, data.pipeline.chat_format, None, vars(data.options), lessons), folder)
    return data, " ".join(str(one.message) for one in said if one.category is LitMMWarning)


def paired_inputs(data, pipe):
    """For each test entry: its name, our inputs, and the pipeline's."""
    for name, (batch,) in zip(data.names("test"), data.test_dataloader(), strict=True):
        (target,) = batch.targets
        yield name, batch.generation_inputs(), inputs_for(pipe, target.image, target.prompt)


@torch.no_grad()
def assert_same_inputs(data, model, folder, but=()):
    pipe = pipeline("image-text-to-text", str(folder))
    for name, ours, theirs in paired_inputs(data, pipe):
        if name in but:
            continue
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name
        pixels = theirs["pixel_values"].flatten()
        torch.testing.assert_close(pixels, ours["pixel_values"].flatten(), atol=1e-5, rtol=0, msg=name)
        greedy = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        logits = pipe.model.generate(**theirs, **greedy).logits, model.generate(**ours, **greedy).logits
        torch.testing.assert_close(*logits, atol=1e-4, rtol=0, msg=name)


def differing(said):
    return set(re.findall(r"differs from training on (\w+):", said))


def from_zoo(name):
    processor, config = all_models()[name]()
    return built(config), {"processor": processor, "model_config": config}


@pytest.mark.slow
@pytest.mark.parametrize("name", all_models())
def test_every_model_gets_the_inputs_of_its_test_run_from_a_plain_pipeline(name, tmp_path):
    model, options = from_zoo(name)
    # As a run does: transformers may load a tokenizer as another class than it was saved from.
    options["processor"] = AutoProcessor.from_pretrained(saved(name, tmp_path / "base"))
    family = kind_for(options["processor"], options["model_config"]).name
    cap = None if family in WITHOUT_A_CAP else 2
    data, said = exported(tmp_path / "out", model, entries(tmp_path), max_tiles=cap, **options)
    # A processor that crops goes on doing so for the captions.
    crops = data.pipeline.chat_format.family.tiling((400, 300), 1).fit == "crop"
    assert differing(said) == ({"detection", "ocr", "extract"} if crops else set())
    assert_same_inputs(data, model, tmp_path / "out", but=differing(said))


@pytest.mark.parametrize("name", ["llava", "tiny"])
def test_a_processor_that_crops_is_made_to_pad_if_all_entries_were_shown_whole(name, tmp_path):
    recipe, given = Tiny(fit="crop"), entries(tmp_path)
    model, options = from_zoo(name) if name == "llava" else (recipe.build().eval(), {"processor": recipe.processor})
    del given["caption"]
    data, said = exported(tmp_path / "out", model, given, **options)
    assert not said and data.pipeline.chat_format.family.tiling((400, 300), 1).fit == "crop"
    assert_same_inputs(data, model, tmp_path / "out")


@pytest.mark.parametrize("caps", [(1, 1, 1, 1), (4, 4, 5, 8), (1, 4, 1, 3)])
def test_the_processor_has_the_cap_that_the_entries_share(caps, tmp_path):
    model, options = from_zoo("idefics3")
    given = {
        name: {**entry, "max_tiles": cap} for (name, entry), cap in zip(entries(tmp_path).items(), caps, strict=True)
    }
    data, said = exported(tmp_path / "out", model, given, max_tiles=caps[0], **options)
    assert differing(said) == ({"detection"} if caps == (1, 4, 1, 3) else set())
    assert_same_inputs(data, model, tmp_path / "out", but=differing(said))
    images = AutoProcessor.from_pretrained(tmp_path / "out").image_processor
    # llama.cpp and vLLM count the tiles by these two alone.
    assert images.size["longest_edge"] == math.isqrt(caps[0]) * images.max_image_size["longest_edge"]


@pytest.mark.parametrize("name", ["qwen2_vl", "gemma4"])
def test_a_cap_that_the_processor_can_express_is_in_its_files(name, tmp_path):
    model, options = from_zoo(name)
    images = options["processor"].image_processor
    if name == "gemma4":
        images.max_soft_tokens = 280
    else:
        images.size = type(images.size)(shortest_edge=56 * 56, longest_edge=28 * 28 * 1000)
    given = {"caption": entries(tmp_path, [(700, 500)] * 4)["caption"]}
    data, said = exported(tmp_path / "out", model, given, max_tiles=1, **options)
    assert not said
    ((_, ours, theirs),) = paired_inputs(data, card_of(tmp_path / "out")["pipe"])
    assert theirs["input_ids"].tolist() == ours["input_ids"].tolist()
    assert 100 < (ours["input_ids"] == data.pipeline.chat_format.image_id).sum() <= 256


def test_an_entrys_own_template_and_an_opening_that_differs_from_training_are_in_the_processor(tmp_path):
    thinking = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\nFirst, ' }}{% endif %}"
    )
    for number, template in enumerate(("vicuna_v1.1", thinking + "\n")):
        given, recipe = {"caption": entries(tmp_path)["caption"] | {"template": template}}, Tiny()
        model = recipe.build().eval()
        data, said = exported(tmp_path / str(number), model, given, processor=recipe.processor)
        assert not said
        assert_same_inputs(data, model, tmp_path / str(number))


def test_an_image_that_llama_cpp_hands_over_as_text_opens_a_turn_as_in_training(tmp_path):
    like_smolvlm = (
        "{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
        "{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}<end_of_utterance>\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    model, options = from_zoo("idefics3")
    given = {"caption": entries(tmp_path)["caption"] | {"template": like_smolvlm}}
    data, _ = exported(tmp_path / "out", model, given, **options)
    assert_same_inputs(data, model, tmp_path / "out")
    turns = [("user", "<__media_x__>What?"), ("assistant", "A cat."), ("user", "And: <__media_x__>")]
    chat = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    assert AutoProcessor.from_pretrained(tmp_path / "out").apply_chat_template(chat).splitlines() == [
        "User:<__media_x__>What?<end_of_utterance>",
        "Assistant: A cat.<end_of_utterance>",
        "User: And: <__media_x__><end_of_utterance>",
    ]


def test_what_no_processor_reproduces_is_said_by_export_and_in_the_card(tmp_path):
    given = entries(tmp_path)
    given["detection"]["template"] = "vicuna_v1.1"
    _, said = exported(tmp_path / "out", Tiny().build(), given, processor=tiny_spec(), max_tiles=4, pad_pages=True)
    for text in (said, (tmp_path / "out/README.md").read_text()):
        assert "caption: the processor tiles as it does by itself, not by max_tiles=4" in text
        assert "ocr: training fitted each page" in text
        assert "detection: the processor has the run's chat template" in text


def test_an_export_decodes_greedily_and_to_the_end_whatever_its_base_asks_for(tmp_path):
    recipe, record = Tiny(), {"image": picture(tmp_path / "a.png").name, "caption": "a red box " * 100}
    model = recipe.build().eval()
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0, no_repeat_ngram_size=1)
    given = {"long": {"path": str(write_json(tmp_path / "long.jsonl", [record]))}}
    data, _ = exported(tmp_path / "out", model, given, processor=recipe.processor)
    card, ((batch,),) = card_of(tmp_path / "out"), data.test_dataloader()
    assert card["pipe"].model.generation_config.max_new_tokens > (batch.labels >= 0).sum() > 256
    ids = batch.generation_inputs()
    with torch.no_grad():
        for _ in range(12):
            best = model(input_ids=ids["input_ids"], pixel_values=ids["pixel_values"]).logits[:, -1:].argmax(-1)
            ids["input_ids"] = torch.cat([ids["input_ids"], best], dim=1)
    expected = data.tokenizer.decode(ids["input_ids"][0, -12:], skip_special_tokens=True).strip()
    assert batch.targets[0].prompt in card["PROMPTS"]["long"]
    assert card["ask"](str(tmp_path / "a.png"), batch.targets[0].prompt, max_new_tokens=12) == expected != ""


def test_a_checkpoint_without_lessons_gives_those_that_its_settings_name(tmp_path):
    given = entries(tmp_path)
    given["ocr"] |= {"prompt": "Read.", "max_tiles": 3}
    data = module(train=given, max_tiles=2, pad_pages=True)
    found = lessons_of_version_1(given)
    assert found.pop("detection").task is None
    assert found == {name: replace(lesson_of(data.pipeline.entries["train"][name]), max_new_tokens=0) for name in found}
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
def test_a_smolvlm_export_gives_the_test_runs_answers_on_photos_and_receipts(data, smol_processor, tmp_path):
    given = real_entries(data)
    overrides = [
        f"+data.{stage}.{name}.{key}={value}"
        for stage in ("train", "test")
        for name, entry in given.items()
        for key, value in entry.items()
    ]
    run = ["model=smolvlm", f"model.name={SMOLVLM}", "model.freeze=[vision,language]", "trainer.max_steps=1"]
    inputs = ["model.tile_size=128", "data=custom", "data.max_tiles=1", "data.batch_size=1"]
    train(tmp_path / "run", *run, *inputs, *overrides)
    command("export", tmp_path / "run/checkpoints/last.ckpt", tmp_path / "out", "--replay", 0)

    ask = card_of(tmp_path / "out")["ask"]
    for name in given:
        (line,) = jsonl(tmp_path / f"run/predictions/{name}.jsonl")
        assert ask(line["image"], line["prompt"], max_new_tokens=8) == line["prediction"] != "", name


@pytest.mark.slow
def test_smolvlms_processor_gives_the_ids_and_pixels_of_a_run_with_several_tiles(data, tmp_path):
    model, _ = from_zoo("idefics3")  # No weights are run.
    processor = from_hub("AutoProcessor", SMOLVLM)
    tested, _ = exported(tmp_path / "out", model, real_entries(data), processor=processor, max_tiles=4)
    for name, ours, theirs in paired_inputs(tested, card_of(tmp_path / "out")["pipe"]):
        assert theirs["input_ids"].tolist() == ours["input_ids"].tolist(), name
        assert 2 < ours["pixel_values"].shape[1] <= 5
        torch.testing.assert_close(theirs["pixel_values"], ours["pixel_values"], atol=1e-5, rtol=0, msg=name)

"""Gemma 3, Gemma 4 and PaliGemma against their own processors and models."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from lit_mm.batches.batch import Collator
from lit_mm.errors import ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.registry import family_of
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.pipeline import Process
from lit_mm.text.masking import Text
from lit_mm.text.templates import Said
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import built, saved
from tests.families.zoo.gemma import MODELS, gemma4
from tests.support import answers, batches, chat, coco, module, picture, rendered, supervised, train, write_json

# Images, question and answer. The first sample's image lies where the later ones have text.
RECORDS = [
    (["wide.png"], "What is it?", "A red box on the left of a blue ring."),
    ([], "Say a word.", "Red green blue " * 8 + "yellow."),
    (["tall.png", "wide.png"], "Which is large?", "The left one."),
    (["tall.png"], "Describe the picture in a short sentence.", "Two small circles."),
]


def data_for(folder, name, records=RECORDS, stage="test", **options):
    picture(folder / "wide.png", (150, 70), 1)
    picture(folder / "tall.png", (41, 97), 2)
    chats = [
        chat("<image>" * len(images) + question, answer, id=number, **({"image": images} if images else {}))
        for number, (images, question, answer) in enumerate(records)
    ]
    processor, config = MODELS[name]()
    options = {"processor": processor, "model_config": config, "batch_size": len(records), **options}
    return module(**{stage: {"c": write_json(folder / "c.json", chats)}}, **options), processor, config


def their_inputs(processor, folder, record, answered=True):
    names, question, answer = record
    images = [Image.open(folder / name) for name in names]
    if not hasattr(processor, "boi_token"):
        suffix = {"suffix": answer} if answered else {}
        return processor(images=[images], text="<image>" * len(images) + question, **suffix, return_tensors="pt")
    turns = [{"role": "user", "content": [{"type": "image"}] * len(images) + [{"type": "text", "text": question}]}]
    turns += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] * answered
    text = processor.apply_chat_template(turns, add_generation_prompt=not answered)
    return processor(images=[images], text=text, add_special_tokens=False, return_tensors="pt")


def lively(config, attention=None):
    """Gemma 3's projector starts at zero, which would make all image tokens alike."""
    model = built(config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    if attention:
        model.set_attn_implementation(attention)
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", MODELS)
def test_the_inputs_for_training_and_generation_are_the_processors(tmp_path, name):
    data, processor, _ = data_for(tmp_path, name, RECORDS[2:3], exact_pixels=True, pad_to=1)
    (batch,) = data.test_dataloader()[0]
    for ours, answered in ((batch.model_inputs(), True), (batch.generation_inputs(), False)):
        theirs = dict(their_inputs(processor, tmp_path, RECORDS[2], answered))
        if not answered:
            theirs.pop("labels", None)
        assert set(ours) - {"labels"} == set(theirs) - {"labels"}
        torch.testing.assert_close({key: ours[key] for key in theirs}, theirs)


@pytest.mark.parametrize(
    ("name", "attention"),
    [("gemma3", "eager"), *(pytest.param(name, None, marks=pytest.mark.slow) for name in MODELS)],
)
def test_packed_samples_get_the_logits_and_losses_that_they_get_alone(tmp_path, name, attention):
    data, _, config = data_for(tmp_path, name)
    samples = [rendered(data.pipeline.entry("c"), number) for number in range(len(RECORDS))]
    model, collate = lively(config, attention), partial(Collator.of, data.pipeline.chat_format)
    alone = {sample.key: model(**collate()([[sample]]).model_inputs()) for sample in samples}
    for rows in ([samples, samples[::-1]], [samples[2:], samples[1::-1]]):
        batch = collate(multiple=8)(rows, packed=True)
        logits = model(**batch.model_inputs()).logits
        for row, keys, lengths in zip(logits, batch.keys, batch.lengths, strict=True):
            for key, own in zip(keys, row[: sum(lengths)].split(lengths), strict=True):
                torch.testing.assert_close(own, alone[key].logits[0], atol=2e-4, rtol=0)
        sums, counts = SampleLosses(model)(model, batch)
        expected = torch.stack([alone[key].loss for row in batch.keys for key in row])
        torch.testing.assert_close(sums / counts, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_unified", "paligemma"])
def test_a_stand_in_image_changes_no_loss_of_packed_rows(tmp_path, name):
    data, _, config = data_for(tmp_path, name, RECORDS[1:2] * 2, "train", packing=True, max_length=150)
    model = lively(config)
    (plain,) = batches(data, 1)
    data.pipeline.restart()
    filled = next(iter(data.pipeline.train_loader(process=Process(0, 2))))
    assert plain.images is None and filled.images is not None
    torch.testing.assert_close(model(**filled.model_inputs()).loss, model(**plain.model_inputs()).loss)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_packing_is_refused_without_the_config(tmp_path, name):
    with pytest.raises(ConfigError, match=r"cannot be packed: .* no `model_config` was given"):
        data_for(tmp_path, name, stage="train", packing=True, model_config=None)


@pytest.mark.parametrize("name", ["gemma3", "paligemma"])
def test_packed_rows_are_refused_to_flash_attention(tmp_path, name):
    (batch,) = batches(data_for(tmp_path, name, stage="train", packing=True, max_length=200)[0], 1)
    with pytest.raises(ConfigError, match="FlashAttention takes none"):
        batch.model_inputs(flash_attention=True)


@pytest.mark.parametrize(
    ("name", "setting", "value", "message"),
    [
        ("gemma3", "do_pan_and_scan", True, "no pan-and-scan"),
        ("paligemma", "do_resize", False, "not set to stretch"),
        ("gemma4", "do_resize", False, "does not resize"),
        ("gemma3", "use_bidirectional_attention", True, "would see itself"),
        ("gemma4", "use_bidirectional_attention", "all", "would see itself"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, setting, value, message):
    processor, config = MODELS[name]()
    setattr(processor.image_processor if setting.startswith("do_") else config.text_config, setting, value)
    with pytest.raises(ConfigError, match=message):
        family_of(processor, config, name)


@pytest.mark.parametrize(("max_tiles", "budget"), [(None, 560), (1, 140), (2, 280), (9, 560)])
def test_gemma4_has_the_processors_grid_for_any_size_under_the_budget_that_fits(max_tiles, budget):
    processor, config = gemma4(budget=560)
    family, rng = family_of(processor, config), np.random.default_rng(budget)
    for size in [(1, 1), (900, 1), (1, 900), *rng.integers(1, 300, (8, 2)).tolist()]:
        image = Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8))
        theirs = processor.image_processor([image], max_soft_tokens=budget, return_tensors="pt")
        tiling = family.tiling(size, max_tiles)
        assert tiling.budget <= (max_tiles or 3)
        assert family.image_text(tiling).repeats == (int(theirs["num_soft_tokens_per_image"][0]),)
        tiles = family.exact_tiles(image, tiling)
        stacked = family.layout.stack(tiles)
        patches = theirs["pixel_values"][theirs["image_position_ids"][..., 0] >= 0]
        torch.testing.assert_close(family.layout.normalise(stacked, torch.float32), patches)
        np.testing.assert_array_equal(family.layout.unstack(stacked, [tiling])[0], tiles[0])


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gemma4_small", "gemma4_unified"])
def test_gemma4_never_trains_its_audio_weights_and_adapts_only_its_language_model(name, rank):
    processor, config = MODELS[name]()
    parts, tuning = family_of(processor, config).weight_parts, Tuning(lora_rank=rank, freeze=[])
    model = tuning.apply(built(config), parts)
    weights = dict(model.named_parameters())
    audio = [weight for key, weight in weights.items() if "audio" in key]
    assert audio and not any(weight.requires_grad for weight in audio)
    assert all(weight.requires_grad for key, weight in weights.items() if "vision" in key)
    assert all((parts.of(key) == "language") == ("language_model" in key) for key in weights)
    assert {key.split(".")[1] for key in weights if "lora_" in key} == ({"language_model"} if rank else set())
    assert {group["part"] for group in tuning.optimizer(model, parts).param_groups} == {
        "vision",
        "projector",
        "language",
    }


@pytest.mark.parametrize("name", ["paligemma", "paligemma2"])
def test_paligemma_trains_on_five_rounds_and_no_answer_sees_itself_or_a_later_one(tmp_path, name):
    picture(tmp_path / "a.png", (40, 30), 1)
    rounds = ["<image>What is it?", "A box.", *(text for n in range(4) for text in (f"Say {n}.", f"It is {n}."))]
    processor, config = MODELS[name]()
    path = write_json(tmp_path / "c.json", [chat(*rounds, image="a.png")])
    data = module(test={"c": path}, processor=processor, model_config=config, pad_to=1)
    (batch,), model = data.test_dataloader()[0], lively(config)
    assert supervised(processor.tokenizer, batch.labels[0]) == [f"{text}<eos>" for text in rounds[1::2]]

    inputs, prompt = batch.model_inputs(), batch.generation_inputs()
    prefix = inputs["input_ids"][inputs["token_type_ids"] == 0]
    assert processor.decode(prefix) == "<image>" * 16 + "<bos>What is it?\n"
    assert torch.equal(prompt["token_type_ids"], inputs["token_type_ids"][:, : batch.prompt_len[0][0]])
    logits = model(**inputs).logits
    for place in (len(prefix), len(prefix) + 10, batch.prompt_len[0][0] - 2):
        changed = inputs["input_ids"].clone()
        changed[0, place] = changed[0, len(prefix) - 2]
        torch.testing.assert_close(model(**inputs | {"input_ids": changed}).logits[:, :place], logits[:, :place])


def test_paligemma_puts_its_images_first_and_a_system_turn_before_the_question():
    family = family_of(*MODELS["paligemma"]())
    question = [Text("What is it?\n"), family.image_text(family.tiling((9, 9), None)), Text(" Say a word.")]
    turns = [Said("system", [Text("Be short.")]), Said("user", question), Said("assistant", [Text(" Red. ")])]
    text = family.text_of(ChatFormat(family).encoder()(turns).ids)
    assert text == "<image>" * 16 + "<bos>Be short. What is it? Say a word.\nRed.<eos>"


def test_paligemma_under_another_template_trains_on_the_last_answer_or_not_at_all(tmp_path):
    path = write_json(tmp_path / "c.json", [chat("Say red.", "Red.", "Say blue.", "Blue.")])
    processor, _ = MODELS["paligemma"]()

    def inputs(supervise):
        entry = {"path": path, "task": {"name": "chat", "supervise": supervise}}
        return batches(module(train={"c": entry}, processor=processor, template="plain", pad_to=1), 1)[0].model_inputs()

    last = inputs("last")
    assert processor.decode(last["input_ids"][0][last["token_type_ids"][0] == 1]) == "Blue.<eos>"
    with pytest.raises(ConfigError, match="an earlier answer carries a loss"):
        inputs("all")


def test_paligemmas_template_gives_the_prompt_of_training_through_the_processor(tmp_path):
    data, processor, _ = data_for(tmp_path, "paligemma", RECORDS[:1])
    (batch,) = data.test_dataloader()[0]
    content = [{"type": "image", "image": Image.open(tmp_path / "wide.png")}, {"type": "text", "text": RECORDS[0][1]}]
    processor.chat_template = data.pipeline.chat_format.template
    turns = [{"role": "user", "content": content}]
    served = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=True, return_dict=True)
    assert batch.prompts()[0].tolist() == served["input_ids"]


def test_paligemma_writes_boxes_in_its_own_tokens_on_the_stretched_image(tmp_path):
    processor, _ = MODELS["paligemma"]()
    known = len(processor.tokenizer)
    data = module(test={"a": coco(tmp_path, {1: [("cat", [16, 6, 32, 36])]})}, processor=processor, codec=None)
    ((_, _, answer),) = answers(data, data.test_dataloader()[0])
    assert answer == "<loc0128><loc0256><loc0768><loc0512> cat<eos>"
    assert len(data.tokenizer) == known


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
def test_gemma4_writes_boxes_in_thousandths_with_y_first(tmp_path, name):
    processor, _ = MODELS[name]()
    data = module(test={"a": coco(tmp_path, {1: [("cat", [16, 6, 32, 36])]})}, processor=processor, codec=None)
    ((_, _, answer),) = answers(data, data.test_dataloader()[0])
    assert answer == '[{"box_2d": [125, 250, 750, 500], "label": "cat"}]<turn|>'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "name"), [("gemma3", "gemma3"), ("gemma4", "gemma4_small"), ("paligemma", "paligemma2")]
)
def test_a_preset_learns_from_packed_rows(tmp_path, preset, name):
    data_for(tmp_path, name)
    results = train(
        tmp_path / "run",
        f"model={preset}",
        f"model.name={saved(name, tmp_path / 'model')}",
        "model.lr=3e-2",
        "data=custom",
        *(f"+data.{stage}.c.path={tmp_path / 'c.json'}" for stage in ("train", "val")),
        "+data.val.c.overlap=keep",
        "data.packing=true",
        "data.max_length=256",
        "data.batch_size=2",
        "data.steps_per_epoch=8",
        "validate_first=true",
    )
    assert results["val/c/loss"] < results["before/c/loss"] - 1

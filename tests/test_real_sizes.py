"""Every preset under default settings, with images of real sizes. A new preset fails here until it has a row."""

import json
import re
from functools import cache
from itertools import cycle

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from lit_mm import ChatSession, ModelSpec, Pipeline
from lit_mm.batches.budget import ImageBudget
from lit_mm.errors import BadSample, ConfigError
from lit_mm.training.export.processor import save_processor
from tests.families.real_sizes import at_real_size
from tests.families.zoo import built
from tests.support import ROOT, SMOLVLM, chat, coco, from_hub, jsonl, planned, rendered, train, write_json

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")

PRESETS = {
    # preset: (the zoo's name, the frames that it sees of 30 seconds)
    "composed": (None, 6),
    "gemma3": ("gemma3", 8),
    "gemma4": ("gemma4", 8),
    "hf": ("mistral3", 8),
    "internvl": ("internvl", 8),
    "llava": ("llava", 5),  # Eight would be more than the model's 4,096 positions.
    "llava_next": ("llava_next", 8),
    "llava_onevision": ("llava_onevision", 8),
    "paligemma": ("paligemma", 8),
    "perception_lm": ("perception_lm", 8),
    "qwen2_5_vl": ("qwen2_5_vl", 60),
    "qwen2_vl": ("qwen2_vl", 60),
    "qwen3_5": ("qwen3_5", 60),
    "qwen3_vl": ("qwen3_vl", 60),
    "smolvlm": ("idefics3", 8),
    "smolvlm2": ("smolvlm2", 30),
    "tiny": (None, 8),
}
SIZES = {"photo": (4032, 3024), "small": (640, 480), "page": (2480, 3508), "screen": (1932, 1092)}
MEDIA = ["photo", "small", "page", "clip"]
ANSWERS = [f"{colour} box" for colour in ("red", "green", "blue", "pink")] + ["the" + " box" * 300]
LANGUAGE_MODELS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml") if path.stem != "detector")
each_preset = pytest.mark.parametrize("preset", LANGUAGE_MODELS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real_sizes")
    for name, (width, height) in SIZES.items():
        image = Image.new("RGB", (width, height), "white")
        ImageDraw.Draw(image).rectangle((width // 2, height // 4, width * 3 // 4, height // 2), "red")
        image.save(folder / f"{name}.jpg")
    with av.open(folder / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 2, width=1920, height=1080)
        frame = av.VideoFrame.from_ndarray(np.zeros((1620, 1920), np.uint8), format="yuv420p")
        for frame.pts in range(60):
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return folder


def record(name, *answers):
    marker, media = ("<video>", {"video": "clip.mp4"}) if name == "clip" else ("<image>", {"image": f"{name}.jpg"})
    texts = [text for answer in answers for text in ("What is there?", answer)]
    return chat(marker + texts[0], *texts[1:], id=name, **media)


@cache
def model_of(preset):
    name, _ = PRESETS[preset]
    if preset == "composed":
        return {"processor": ModelSpec(template="chatml", image_size=224, tokens_per_tile=256)}
    return dict(zip(("processor", "model_config"), at_real_size(name), strict=True)) if name else {"processor": "tiny"}


def opened(preset, **options):
    return Pipeline(**model_of(preset), num_workers=0, **options)


@cache
def in_every_stage(preset, folder):
    """Five rounds to train and validate on, and one short round to test and to predict."""
    long = write_json(folder / "long.json", [record(name, *ANSWERS) for name in MEDIA])
    short = write_json(folder / "short.json", [record(name, "red") for name in MEDIA])
    return opened(preset, train={"c": long}, val={"c": long}, test={"c": short}, predict={"c": short})


def plans(pipeline, stage):
    entry = pipeline.entry("c", stage)
    return [planned(entry, number).plan for number in range(len(entry.dataset))]


@each_preset
@pytest.mark.parametrize("stage", ["train", "val"])
def test_every_token_of_five_rounds_carries_a_loss(preset, stage, folder):
    pipeline = in_every_stage(preset, folder)
    for plan in plans(pipeline, stage):
        trained = pipeline.tokenizer.decode(plan.tokens.ids[plan.tokens.supervised], skip_special_tokens=True)
        assert "".join(trained.split()) == "".join(ANSWERS).replace(" ", "") and not plan.truncated


@each_preset
def test_the_view_depends_on_neither_the_stage_nor_the_answer(preset, folder):
    def views(stage):
        found = plans(in_every_stage(preset, folder), stage)
        return [[(seen.tiling, seen.view.matrix.tolist(), seen.frames) for seen in plan.pictures] for plan in found]

    assert views("train") == views("val") == views("test") == views("predict")


@each_preset
def test_a_clip_keeps_its_frames(preset, folder):
    clip = plans(in_every_stage(preset, folder), "train")[MEDIA.index("clip")]
    assert sum(len(seen.frames) or 1 for seen in clip.pictures) == PRESETS[preset][1]


@pytest.mark.slow
@each_preset
def test_the_exported_processor_gives_the_image_tokens_of_training(preset, folder, tmp_path):
    pipeline = in_every_stage(preset, folder)
    save_processor(pipeline, tmp_path)
    processor, chat_format = AutoProcessor.from_pretrained(tmp_path), pipeline.chat_format
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]
    )
    for name, plan in zip(MEDIA[:3], plans(pipeline, "train"), strict=False):
        ids = processor(text=[text], images=[[Image.open(folder / f"{name}.jpg")]])["input_ids"][0]
        assert list(ids).count(chat_format.image_id) == (plan.tokens.ids == chat_format.image_id).sum()


@pytest.mark.parametrize("preset", ["qwen2_5_vl", "qwen3_vl", "internvl"])
def test_the_exported_video_processor_gives_the_frames_of_training(preset, folder, tmp_path):
    pipeline = in_every_stage(preset, folder)
    save_processor(pipeline, tmp_path)
    processor, plan = AutoProcessor.from_pretrained(tmp_path), plans(pipeline, "test")[MEDIA.index("clip")]
    (seen,) = plan.pictures
    frames = torch.zeros(1, 3, 540, 960, dtype=torch.uint8).expand(seen.tiling.count, -1, -1, -1)
    chosen = VideoMetadata(total_num_frames=60, fps=2, frames_indices=list(seen.tiling.timing.indexes))
    asked = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "What is there?"}]}
    text = processor.apply_chat_template([asked], add_generation_prompt=True)
    made = processor(text=[text], videos=[frames], video_metadata=[chosen], do_sample_frames=False)
    assert list(made["input_ids"][0]) == plan.tokens.ids[: plan.tokens.answer_start].tolist()


@pytest.mark.parametrize("preset", ["qwen2_5_vl", "qwen3_vl", "internvl", "llava_onevision", "smolvlm2"])
@pytest.mark.parametrize("seconds", [30, 600])
def test_the_exported_video_processor_chooses_the_frames_of_training(preset, seconds, folder, tmp_path):
    pipeline, total = in_every_stage(preset, folder), 5 * seconds
    save_processor(pipeline, tmp_path)
    videos = AutoProcessor.from_pretrained(tmp_path).video_processor
    theirs = videos.sample_frames(VideoMetadata(total_num_frames=total, fps=5, duration=seconds))
    most = 256 if preset.startswith("qwen") and seconds == 600 else None
    ours = pipeline.chat_format.family.video.sample(total, 5, most, None)
    assert videos.do_sample_frames and tuple(map(int, theirs)) == ours.indexes


@pytest.mark.parametrize("preset", ["qwen3_vl", "internvl", "smolvlm", "llava_next", "perception_lm"])
def test_several_images_share_the_budget(preset, folder):
    counts = [1, 2, 3, 12]
    records = [chat("<image>" * count + "Alike?", "yes", image=["photo.jpg"] * count, id=count) for count in counts]
    pipeline = opened(preset, train={"c": write_json(folder / "several.json", records)}, image_tokens=6000)
    tokens = [(plan.tokens.ids == pipeline.chat_format.image_id).sum() for plan in plans(pipeline, "train")]
    each = [total / count for total, count in zip(tokens, counts, strict=True)]
    assert each == sorted(each, reverse=True) and each[-1] < each[0]
    assert max(tokens[:3]) <= 6000


@pytest.mark.parametrize("preset", ["qwen3_vl", "internvl", "smolvlm"])
def test_set_up_names_a_max_length_under_which_all_answers_are_whole(preset, folder):
    records = [record("photo", "the" + " box" * (900 * number)) | {"id": number} for number in range(4)]
    entry = {"c": write_json(folder / "pages.json", records)}
    with pytest.raises(ConfigError, match=r"train\.c: \d of the 4 samples .* more than 1,024 tokens") as error:
        opened(preset, train=entry, max_length=1024)
    enough = int(re.search(r"max_length=(\d+)", str(error.value))[1])
    longest = max(len(plan.tokens.ids) for plan in plans(opened(preset, train=entry, max_length=enough), "train"))
    assert enough - 128 < longest <= enough


@pytest.mark.parametrize(("images", "words"), [(1, 5000), (9, 1)])
def test_set_up_finds_long_prompts_behind_short_answers(images, words, folder):
    records = [record("small", "a red box") for _ in range(30)]
    for more in range(4):
        question = "<image>" * (images + more) + " box" * words
        records.append(chat(question, "red", image=["small.jpg"] * (images + more)))
    entry = {"c": write_json(folder / "prompts.json", [one | {"id": key} for key, one in enumerate(records)])}
    with pytest.raises(ConfigError, match="4 of the 34 samples") as error:
        opened("llava", train=entry)
    enough = int(re.search(r"max_length=(\d+)", str(error.value))[1])
    longest = max(len(plan.tokens.ids) for plan in plans(opened("llava", train=entry, max_length=enough), "train"))
    assert enough - 128 < longest <= enough


@pytest.mark.parametrize("preset", ["perception_lm", "internvl", "smolvlm", "llava_next", "qwen3_vl"])
def test_an_image_of_any_shape_keeps_within_the_budget(preset):
    family = opened(preset).chat_format.family
    for tokens in (2400, 3328, 5000):
        cap = ImageBudget(family, tokens).cap()
        assert max(family.tokens_of(family.tiling((4000, height), cap)) for height in range(200, 9000, 150)) <= tokens


def test_a_rare_long_sample_counts_against_the_error_budget_and_is_whole_in_evaluation(folder, tmp_path):
    records = [record("small", "the" + " box" * (3000 if number == 7 else 1)) | {"id": number} for number in range(100)]
    entry = {"c": write_json(folder / "rare.json", records)}
    pipeline = opened("tiny", train=entry, run_dir=tmp_path, batch_size=50)
    assert not any(batch.truncated for batch in pipeline.train_loader())
    ((key, cause),) = [(line["key"], line["cause"]) for line in jsonl(tmp_path / "skipped.jsonl")]
    assert key == "c/7" and "max_length is 2048" in cause
    assert plans(opened("tiny", val=entry, max_length=64), "val")[7].tokens.supervised.sum() == 3002


def test_a_centre_crop_hides_no_object_where_the_answer_is_not_known(tmp_path):
    labelled = coco(tmp_path, {1: [("cat", [0, 0, 20, 20])]}, size=(200, 100))
    bare = {"path": tmp_path / "*.png", "categories": ["cat"]}
    pipeline = opened("llava", test={"c": labelled}, predict={"c": bare | {"task": "detection"}})
    tested, predicted = (rendered(pipeline.entry("c", stage), 0).tiles for stage in ("test", "predict"))
    assert np.array_equal(tested, predicted)


def test_a_question_for_a_box_sees_the_whole_image_whatever_its_answer(folder):
    answers = "[0.5, 0.25, 0.75, 0.5]", "There is none."
    tiles = [answer_on_the_screen("llava", folder, "Give the bounding box of it.", answer)[1] for answer in answers]
    assert np.array_equal(*tiles)


@pytest.mark.parametrize(
    ("preset", "box"),
    [("qwen2_5_vl", '"bbox_2d": [322, 119, 483, 238]'), ("qwen3_vl", '"bbox_2d": [500, 250, 750, 500]')],
)
def test_python_writes_the_models_own_boxes(preset, box, tmp_path):
    entry = coco(tmp_path, {1: [("cat", [320, 120, 480, 240])]}, size=(640, 480))
    assert box in plans(opened(preset, test={"c": entry}), "test")[0].answer


def answer_on_the_screen(preset, folder, question, answer):
    path = write_json(folder / "screen.json", [chat("<image>" + question, answer, image="screen.jpg")])
    entry = opened(preset, test={"c": path}).entry("c")
    return planned(entry, 0).plan.answer, rendered(entry, 0).tiles[0]


@pytest.mark.parametrize(
    ("question", "form"),
    [
        ("Answer in JSON.", '[{{"bbox_2d": [{}, {}, {}, {}], "label": "button"}}]'),
        ("Give the bounding box of the button.", "[{},{},{},{}]"),
        ("Press its corners.", "click(x={}, y={}) click({}, {})"),
        ("Point at its corners.", '<points x1="{}" y1="{}" x2="{}" y2="{}">corners</points>'),
        ("Its corners?", '{{"point_2d": [[{}, {}], [{}, {}]]}}'),
        ("Its corners?", '{{"start_coordinate": [{}, {}], "coordinate2": [{}, {}]}}'),
        ("Drag over it.", "drag(start_box='({},{})', end_box='({},{})')"),
        ("Click its corners.", '[{{"x": {}, "y": {}}}, {{"point": [{}, {}]}}]'),
        ("Locate it.", '{{"xmin": {}, "ymin": {}, "xmax": {}, "ymax": {}}}'),
    ],
)
def test_pixels_that_are_written_in_a_text_move_with_the_image(question, form, folder):
    answer, tile = answer_on_the_screen("qwen2_5_vl", folder, question, form.format(966, 273, 1449, 546))
    ys, xs = np.nonzero(tile[..., 1] < 128)
    numbers = list(map(int, re.findall(r"\b\d{2,}\b", answer)))
    assert tile.shape[1] < 1932 and answer == form.format(*numbers)
    assert numbers == pytest.approx([xs.min(), ys.min(), xs.max(), ys.max()], abs=2)


@pytest.mark.parametrize(
    ("preset", "answer"),
    [
        ("qwen2_5_vl", "The bars are [100, 200, 300, 400], and the line meets (30, 40)."),
        ("qwen2_5_vl", '{"bbox_2d": [0.5, 0.25, 0.75, 0.5]}'),
        ("qwen2_5_vl", "Sales by region are [120, 180, 250, 310]."),
        ("qwen2_5_vl", '[{"x": 2019, "y": 40}, {"x": 30, "y": 50}]'),
        ("qwen2_5_vl", '<point x="45.2" y="33.1">button</point>'),
        ("qwen3_vl", '{"bbox_2d": [500, 250, 750, 500]}'),
    ],
)
def test_numbers_that_are_no_pixels_stay(preset, answer, folder):
    assert answer_on_the_screen(preset, folder, "What is there?", answer)[0] == answer


def test_a_box_that_starts_just_outside_the_image_moves_too(folder):
    answer, tile = answer_on_the_screen("qwen2_5_vl", folder, "What is there?", '{"bbox_2d": [-1, 0, 1932, 1092]}')
    assert json.loads(answer)["bbox_2d"] == [-1, 0, *tile.shape[1::-1]]


def test_pixels_are_refused_for_a_model_that_counts_in_thousandths(folder):
    with pytest.raises(BadSample, match="set codec=pixels"):
        answer_on_the_screen("qwen3_vl", folder, "Where?", json.dumps([{"bbox_2d": [966, 273, 1449, 546]}]))


@pytest.mark.slow
def test_a_checkpoint_keeps_its_image_size_for_chat_and_under_another_max_length(folder, tmp_path):
    processor, config = at_real_size("qwen3_vl")
    processor.save_pretrained(tmp_path / "base")
    built(config).save_pretrained(tmp_path / "base")
    path = write_json(folder / "one.json", [record("photo", "red")])
    settings = "model=qwen3_vl", f"model.name={tmp_path / 'base'}", "trainer.max_steps=1", "data.batch_size=1"
    train(tmp_path / "run", path, *settings, "data.max_length=512")
    checkpoint = tmp_path / "run/checkpoints/last.ckpt"
    assert torch.load(checkpoint)["lit_mm"]["data"]["image_tokens"] == 384
    session, grids = ChatSession(checkpoint), []
    session._model.model.visual.register_forward_pre_hook(lambda _, given: grids.append(len(given[0]) // 4))
    session.ask("What is there?", folder / "photo.jpg", max_new_tokens=1)
    assert grids == [22 * 16]
    scoring = "mode=test", f"ckpt={checkpoint}", f"data.test.c.path={path}"
    own, longer = (
        train(tmp_path / name, *scoring, *more) for name, more in (("a", ()), ("b", ["data.max_length=9000"]))
    )
    assert own["test/c/loss"] == longer["test/c/loss"]


@pytest.mark.slow
def test_chat_keeps_the_shape_of_a_page_as_a_run_of_ocr_did(folder, tmp_path):
    path = write_json(folder / "ocr.json", [{"image": "small.jpg", "caption": "red"}])
    train(tmp_path, path, "model=tiny", "data.task=ocr", "trainer.max_steps=1")
    shown = []
    for named in ({}, {"task": "ocr"}):
        session = ChatSession(tmp_path / "checkpoints/last.ckpt", **named)
        session._model.model.vision_tower.register_forward_pre_hook(lambda _, given: shown.append(given[0]))
        session.ask("Read it.", folder / "small.jpg", max_new_tokens=1)
    assert torch.equal(*shown)


@pytest.mark.slow
def test_smolvlm_sees_a_page_of_2500_words_alike_in_training_and_testing(folder):
    words = " ".join(f"{word}{end}" for word, end in zip(["Invoice", "total", "is", "due"] * 625, cycle(["", "", ","])))
    entry = {"c": write_json(folder / "words.json", [record("page", words)])}
    pipeline = Pipeline(train=entry, processor=from_hub("AutoProcessor", SMOLVLM))
    (trained,), (tested,) = plans(pipeline, "train"), plans(Pipeline(test=entry, processor=SMOLVLM), "test")
    assert trained.tiles == tested.tiles == 13
    assert pipeline.tokenizer.decode(trained.tokens.ids[trained.tokens.supervised]) == f" {words}<end_of_utterance>"


@pytest.mark.slow
def test_all_536_boxes_of_an_aerial_image_are_trained_on_under_the_length_that_set_up_names(data):
    options = {"processor": from_hub("AutoProcessor", SMOLVLM)}
    entry = {"c": {"path": data / "dota", "named": 0}}
    with pytest.raises(ConfigError, match="more than 8,192 tokens") as error:
        Pipeline(train=entry, **options)
    enough = int(re.search(r"max_length=(\d+)", str(error.value))[1])
    trained = plans(Pipeline(train=entry, max_length=enough, **options), "train")
    tested = plans(Pipeline(test=entry, **options), "test")
    assert [plan.tiles for plan in trained] == [plan.tiles for plan in tested]
    assert max(len(re.findall(r"[\[;]\d", plan.answer)) for plan in trained) >= 500
    assert not any(plan.truncated for plan in trained)

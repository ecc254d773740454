"""Clips in SmolVLM2's own form. The oracle is its processor, which is given the file and samples by itself."""

import json
from functools import partial

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata, load_video

from lit_mm.errors import BadSample, ConfigError, LitMMWarning
from tests.families.zoo import built, saved
from tests.families.zoo.smolvlm2 import TEMPLATE, smolvlm2
from tests.support import (
    assert_packing_changes_nothing,
    chat,
    command,
    from_hub,
    module,
    picture,
    planned,
    rendered,
    supervised,
    write_json,
)

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def write_clip(path, frames, rate):
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=48, bit_rate=10**6)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`long` has 80 frames at 1 a second, `short` 22 at 4, `frames` those of `long`. Frame n has the grey value 3n."""
    folder = tmp_path_factory.mktemp("clips")
    frames = [np.full((48, 64, 3), 3 * number, np.uint8) for number in range(80)]
    write_clip(folder / "long.mp4", frames, 1)
    write_clip(folder / "short.mp4", frames[:22], 4)
    write_clip(folder / "short.avi", frames[:22], 4)
    (folder / "frames").mkdir()
    for number, pixels in enumerate(frames):
        Image.fromarray(pixels).save(folder / f"frames/{number}.png")
    for number in range(3):
        picture(folder / f"still/{number}.png", seed=0)
    picture(folder / "a.png", (60, 30))
    return folder


@pytest.fixture(scope="module")
def model():
    processor, config = smolvlm2()
    return decoding_with_pyav(processor), config


def decoding_with_pyav(processor):
    """By itself it reads files with torchcodec only."""

    def fetch(paths, sample_indices_fn):
        read = partial(load_video, backend="pyav", sample_indices_fn=sample_indices_fn)
        return list(zip(*map(read, paths), strict=True))

    processor.video_processor.fetch_videos = fetch
    return processor


def asking(video, **fields):
    return chat("<video>What happens?", "It gets lighter.", video=video, **fields)


def native(folder, model, records, stage="train", task=None, **options):
    path = write_json(folder / "records.json", records)
    entry = {"path": path, "augment": False, **(task or {})} if stage == "train" else {"path": path, **(task or {})}
    options = {"processor": model[0], "model_config": model[1], "video": "native", **options}
    return module(**{stage: {"v": entry}}, **options)


def first(data, stage="train"):
    return rendered(data.pipeline.entries[stage]["v"], 0)


def messages(video, question="What happens?", answer="It gets lighter."):
    return [
        {"role": "user", "content": [{"type": "video", "path": str(video)}, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def by_processor(processor, turns, template=None, **sampling):
    return processor.apply_chat_template(
        turns, template, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=sampling
    )


def numbers(frames):
    return [round(float(np.mean(frame)) / 3) for frame in frames]


def numbers_in(inputs):
    return numbers((inputs["pixel_values"][0] * 127.5 + 127.5).numpy())


@pytest.mark.parametrize("video", ["long.mp4", "short.mp4", "short.avi"])
@pytest.mark.parametrize(
    ("task", "sampling"),
    [({}, {}), ({"frames": 3}, {"num_frames": 3}), ({"fps": 2}, {"fps": 2}), ({"fps": 0.1}, {"fps": 0.1})],
)
def test_ids_and_frames_are_the_processors(folder, model, video, task, sampling):
    ours = first(native(folder, model, [asking(video)], task=task))
    theirs = by_processor(model[0], messages(folder / video), TEMPLATE, **sampling)
    assert ours.tokens.ids.tolist() == theirs["input_ids"][0].tolist()
    assert np.allclose(
        [tile.mean() for tile in ours.tiles], (theirs["pixel_values"][0] + 1).mean((1, 2, 3)) * 127.5, 0, 1
    )


@pytest.mark.parametrize(("video", "fields"), [("long.mp4", {}), ("frames", {"fps": 1})])
def test_a_part_of_a_video_is_sampled_as_a_video_of_its_own(folder, model, video, fields):
    processor = model[0]
    ours = first(native(folder, model, [asking(video, start=10, end=40, **fields)]))
    theirs = processor(
        text=processor.apply_chat_template(messages(""), TEMPLATE),
        videos=[[np.stack([np.full((48, 64, 3), 3 * number, np.uint8) for number in range(10, 40)])]],
        video_metadata=[VideoMetadata(total_num_frames=30, fps=1, duration=30)],
        do_sample_frames=True,
        return_tensors="pt",
    )
    assert ours.tokens.ids.tolist() == theirs["input_ids"][0].tolist()
    assert np.abs(np.subtract([tile.mean() / 3 for tile in ours.tiles], numbers_in(theirs))).max() < 0.75


def test_a_count_is_reached_in_a_short_clip_and_caps_a_rate(folder, model):
    for task, count in (({"frames": 16}, 16), ({"frames": 99}, 22), ({"fps": 2, "frames": 4}, 4)):
        assert len(first(native(folder, model, [asking("short.mp4")], task=task, max_length=4096)).tiles) == count


def test_a_folder_without_a_rate_keeps_its_frames_and_cannot_be_sampled_by_rate(folder, model):
    with pytest.warns(LitMMWarning, match="no `fps` in its record"):
        assert len(first(native(folder, model, [asking("still")])).tiles) == 3
    with pytest.raises(BadSample, match="gives no `fps` for the frames"):
        first(native(folder, model, [asking("still")], task={"fps": 1}))


def test_frames_of_one_clip_that_differ_in_size_are_a_bad_sample(tmp_path, model):
    picture(tmp_path / "odd/0.png")
    picture(tmp_path / "odd/1.png", (30, 40))
    with pytest.raises(BadSample, match="differ in size"):
        first(native(tmp_path, model, [asking("odd", fps=1)]))


@pytest.mark.parametrize("stage", ["train", "test"])
def test_a_clip_has_as_many_frames_as_its_budget_holds_unless_the_task_counts_them(folder, model, stage):
    record = chat("<video>What happens?", "It gets lighter.", "And then?", "Nothing.", video="long.mp4")
    five = first(native(folder, model, [record], stage, {"frames": 5}, image_tokens=8), stage)
    fitted = first(native(folder, model, [record], stage, image_tokens=22), stage)
    assert len(five.tiles) == 5 and not fitted.truncated
    assert fitted.tokens.ids.tolist() == five.tokens.ids.tolist() and numbers(fitted.tiles) == numbers(five.tiles)


def test_a_clip_of_which_no_frame_fits_stops_the_set_up(folder, model):
    with pytest.raises(ConfigError, match="more than 16 tokens"):
        native(folder, model, [asking("long.mp4")], max_length=16)


def test_all_frames_share_one_augmentation(folder, model):
    plain = first(native(folder, model, [asking("still", fps=1)])).tiles
    steps = {"geometry": [{"name": "rotate", "degrees": 30}], "photometric": [{"name": "color_jitter", "hue": 0.3}]}
    drawn = first(native(folder, model, [asking("still", fps=1)], task={"augment": steps})).tiles
    assert len(drawn) == 3 and not np.array_equal(drawn[0], plain[0])
    assert all(np.array_equal(frame, drawn[0]) for frame in drawn)


def test_images_and_clips_mix_in_a_batch_packed_or_not_and_the_preview_shows_each_frame(folder, model):
    records = [
        chat("<image><video>Alike?", "No.", image="a.png", video="short.mp4"),
        chat("Say <video>.", "No."),
        chat("<video><video>Alike?", "Yes.", video=["short.mp4", "short.avi"]),
        chat("<image>What?", "Colours.", image="a.png"),
    ]
    records = [{**record, "id": number} for number, record in enumerate(records)]
    data = native(folder, model, records, task={"frames": 2})
    assert_packing_changes_nothing(data, built(model[1]))
    entry = data.pipeline.entries["train"]["v"]
    samples = sorted((rendered(entry, number) for number in range(4)), key=lambda sample: sample.key)
    batch = entry.producer.collator([samples], packed=True)
    assert supervised(data.tokenizer, batch.labels[0]) == [
        f" {answer}<end_of_utterance>" for answer in ("No.", "No.", "Yes.", "Colours.")
    ]
    assert [len(card.figures) for card in entry.producer.cards(batch)] == [3, 0, 4, 1]


@pytest.mark.parametrize("template", [None, "chatml"])
def test_a_clip_has_its_place_in_a_chat_with_reasoning(folder, model, template):
    record = chat("Look: <video>What happens?", "<think>Grey.</think>Light.", video="short.mp4")
    data = native(folder, model, [record], task={"frames": 2}, template=template)
    text = data.tokenizer.decode(planned(data.pipeline.entries["train"]["v"], 0).plan.tokens.ids)
    assert text.index("Look:") < text.index("two frames") < text.index("Frame from 00:01") < text.index("What")


def test_a_model_without_a_video_form_is_refused_only_if_there_are_videos(folder):
    plain = chat("<image>What?", "Colours.", image="a.png")
    module(train={"v": {"path": write_json(folder / "images.json", [plain])}}, video="native")
    with pytest.raises(ConfigError, match=r"no video form .* Set video=frames"):
        module(train={"v": {"path": write_json(folder / "both.json", [plain, asking("long.mp4")])}}, video="native")


def test_frames_as_images_can_be_sampled_by_rate(folder):
    path = write_json(folder / "rate.json", [asking("long.mp4", end=40)])
    for task, expected in (({"fps": 0.1}, [5, 15, 25, 35]), ({"fps": 1, "frames": 2}, [10, 30])):
        tiles = first(module(test={"v": {"path": path, **task}}), "test").tiles
        assert np.abs(np.subtract(numbers(tile[24:40] for tile in tiles), expected)).max() <= 1
    with pytest.raises(ConfigError, match="fps must be a number above 0"):
        module(test={"v": {"path": path, "fps": 0}})


def test_without_num2words_one_line_says_to_install_it(folder, model, tmp_path, monkeypatch):
    smolvlm2()[0].save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    with pytest.raises(ConfigError, match=r"\A.*pip install num2words.*\Z"):
        native(folder, (str(tmp_path), None), [asking("long.mp4")])


@pytest.mark.slow
def test_the_preset_trains_on_clips_in_the_models_form_and_generates_from_them(folder, tmp_path):
    path = write_json(folder / "preset.json", [asking("short.mp4"), asking("long.mp4")])
    held_out = write_json(folder / "held_out.json", [asking("short.avi")])
    printed = command(
        "train",
        f"run_dir={tmp_path / 'run'}",
        "trainer.accelerator=cpu",
        "data.num_workers=0",
        "model=smolvlm2",
        f"model.name={saved('smolvlm2', tmp_path / 'model')}",
        "data=custom",
        f"+data.train.v.path={path}",
        f"+data.test.v.path={held_out}",
        "data.batch_size=2",
        "trainer.max_steps=2",
    )
    assert "series of twelve frames" in printed
    assert any(name.startswith("test") for name in json.loads((tmp_path / "run/metrics.json").read_text()))


@pytest.mark.slow
def test_the_published_processor_gives_the_same_ids_and_pixels_for_real_videos(data):
    processor, folder = from_hub("AutoProcessor", SMOLVLM2), data / "llamafactory"
    entry = {"path": folder / "mllm_video_demo.json"}
    records = json.loads(entry["path"].read_text())
    made = partial(module, test={"v": entry}, processor=processor, video="native", pad_to=1)
    fast, exact = (made(exact_pixels=exact).pipeline.entries["test"]["v"] for exact in (False, True))
    decoding_with_pyav(processor)
    for number, record in enumerate(records):
        question, answer = (turn["content"].replace("<video>", "") for turn in record["messages"][:2])
        assert record["messages"][0]["content"].startswith("<video>") and len(record["messages"]) == 2
        theirs = by_processor(processor, messages(folder / record["videos"][0], question, answer))
        for entry, most in ((fast, 2.0), (exact, 0.01)):
            inputs = entry.producer.collator([[rendered(entry, number)]]).model_inputs()
            assert inputs["input_ids"].tolist() == theirs["input_ids"].tolist()
            off = torch.abs(inputs["pixel_values"] - theirs["pixel_values"]).mean((0, 2, 3, 4)) * 127.5
            print(record["videos"], len(off), "frames; grey levels off in the worst:", float(off.max()))
            assert off.max() < most

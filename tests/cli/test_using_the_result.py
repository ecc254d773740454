import re

import pytest
import torch
from PIL import Image

from lit_mm import ChatSession
from lit_mm.errors import ConfigError
from lit_mm.models.recipes import Tiny
from lit_mm.models.tuning import Tuning
from lit_mm.training.checkpoint.restoring import restore
from tests.support import (
    ROOT,
    chat,
    coco,
    command,
    jsonl,
    module,
    picture,
    python,
    train,
    write_json,
)

LOAD = """
import sys, torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
model, processor = AutoModelForImageTextToText.from_pretrained(sys.argv[1]), AutoProcessor.from_pretrained(sys.argv[1])
turns = [("user", [{"type": "image"}, {"type": "text", "text": "What?"}]), ("assistant", "a box")]
text = processor.apply_chat_template([{"role": role, "content": content} for role, content in turns])
torch.save(model(**processor(text=text, images=[Image.open(sys.argv[2])], return_tensors="pt")).logits, sys.argv[3])
assert not any(name.startswith("lit_mm") for name in sys.modules)
assert not any("lora" in name for name in model.state_dict())
"""


@pytest.mark.slow
def test_an_exported_lora_run_gives_the_checkpoints_logits_in_plain_transformers(tmp_path):
    image = picture(tmp_path / "a.png", (48, 48))
    entry = {"path": write_json(tmp_path / "c.json", [chat("<image>What?", "a box", image="a.png")])}
    train(
        tmp_path / "run",
        "data=custom",
        f"+data.train.c.path={entry['path']}",
        "model.lora_rank=4",
        "model.freeze=[vision]",
        "trainer.max_steps=8",
    )
    checkpoint = tmp_path / "run/checkpoints/last.ckpt"
    command("export", checkpoint, tmp_path / "out")
    python("-c", LOAD, tmp_path / "out", image, tmp_path / "logits.pt", cwd=tmp_path)

    torch.manual_seed(0)
    adapted = Tuning(lora_rank=4).apply(Tiny().build()).eval()
    start = {name: value.clone() for name, value in adapted.state_dict().items()}
    adapted.load_state_dict({name[6:]: value for name, value in torch.load(checkpoint)["state_dict"].items()})
    moved = [name for name, value in adapted.state_dict().items() if not torch.equal(value, start[name])]
    assert {re.search("lora_|projector|$", name)[0] for name in moved} == {"lora_", "projector"}
    (batch,) = module(test={"c": entry}, pad_to=1).test_dataloader()[0]
    torch.testing.assert_close(
        torch.load(tmp_path / "logits.pt"), adapted(**batch.model_inputs()).logits, atol=1e-4, rtol=0
    )
    train(
        tmp_path / "next",
        "data=custom",
        f"+data.train.c.path={entry['path']}",
        f"init_from={checkpoint}",
        "model.lr=1e-30",
        "model.vision_lr=1e-30",
    )
    merged = restore(tmp_path / "next/checkpoints/last.ckpt").model
    torch.testing.assert_close(
        merged(**batch.model_inputs()).logits, adapted(**batch.model_inputs()).logits, atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def grounded(tmp_path_factory):
    """A model that has learnt one two-turn chat by heart."""
    folder = tmp_path_factory.mktemp("chat")
    picture(folder / "a.png", (200, 100))
    record = chat(
        "<image>Where?",
        "<boxes>",
        "And <points> or <boxes>?",
        "a red box",
        image="a.png",
        boxes=[[20, 10, 120, 90]],
        points=[[150, 50]],
    )
    record["conversations"][1]["boxes_seq"] = [[0]]
    record["conversations"][2] |= {"boxes_seq": [[0]], "points_seq": [[0]]}
    path = write_json(folder / "c.json", [record])
    train(
        folder,
        "data=custom",
        f"+data.train.c.path={path}",
        "data.codec={name:bins,bins:100}",
        "data.batch_size=1",
        "data.steps_per_epoch=80",
    )
    return folder


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the codec added")
def test_chat_builds_the_prompt_of_training_and_draws_the_answer(grounded, tmp_path):
    session, prompts = ChatSession(grounded / "checkpoints/last.ckpt"), []
    session._model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: prompts.append(inputs[0]))
    first = session.ask("Where?", grounded / "a.png")
    assert first.objects[0].box == pytest.approx((20, 10, 120, 90), abs=2)
    prompts.clear()
    assert session.ask("And <point> or <box>?", points=[(150, 50)], boxes=[(20, 10, 120, 90)]).text == "a red box"
    (batch,) = module(test={"c": {"path": grounded / "c.json"}}, codec={"name": "bins", "bins": 100}).test_dataloader()[
        0
    ]
    assert torch.equal(prompts[0], batch.generation_inputs()["input_ids"])
    with pytest.raises(ConfigError, match="a <box> for each"):
        session.ask("<box>?")

    turns = "--ask", "Where?", "--ask", "And point(150,50) or box(20, 10, 120, 90)?"
    shown = command(
        "chat",
        grounded / "checkpoints/last.ckpt",
        "--image",
        grounded / "a.png",
        *turns,
        "--draw",
        tmp_path / "out.png",
    )
    assert shown.endswith("a red box\n") and Image.open(tmp_path / "out.png").getpixel(
        (70, round(first.objects[0].box[1]))
    ) == (255, 0, 0)


def test_batched_generation_equals_one_by_one(tmp_path):
    picture(tmp_path / "a.png")
    records = [chat("Where?" + " and" * n, "a", **({"image": "a.png"} if n % 3 else {})) for n in range(7)]
    options = (
        "mode=test",
        "data=custom",
        f"+data.test.c.path={write_json(tmp_path / 'c.json', records)}",
    )
    for size in (1, 7):
        train(tmp_path / str(size), *options, f"data.batch_size={size}")
    alone, together = (jsonl(tmp_path / f"{size}/predictions/c.jsonl") for size in (1, 7))
    assert alone == together and len({line["prediction"] for line in alone}) > 1


def test_pretrained_smolvlm_answers_three_real_sets_as_in_plain_transformers(
    data, tmp_path, smol_processor, smol_model
):
    sets = {
        "vqa": "vqa-rad/testset.json",
        "captions": "coco/annotations/captions_val2017.json",
        "boxes": "coco/annotations/instances_val2017.json",
    }
    entries = [
        f"+data.test.{name}.{pair}"
        for name, path in sets.items()
        for pair in (f"path={data / path}", "limit=2", "max_new_tokens=10")
    ]
    options = (
        "mode=test",
        "model=smolvlm",
        "data=custom",
        "data.max_tiles=1",
        "+data.test.boxes.task=rec",
        "data.eval_batch_size=2",
        "trainer.limit_test_batches=1",
    )
    results = train(tmp_path, *options, *entries)
    assert {"test/vqa/accuracy", "test/captions/cider", "test/boxes/iou_accuracy"} <= set(
        results
    ) and "test/vqa/cider" not in results
    for name in sets:
        for line in jsonl(tmp_path / f"predictions/{name}.jsonl"):
            image = Image.open(line["image"]).convert("RGB")
            parts = [{"type": "image"}, {"type": "text", "text": line["prompt"]}]
            text = smol_processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
            inputs = smol_processor(
                text=text, images=[image], do_image_splitting=False, do_resize=False, return_tensors="pt"
            )
            ids = smol_model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            assert line["prediction"] == smol_processor.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.slow
def test_a_format_a_task_and_a_metric_work_from_outside_the_package(tmp_path):
    picture(tmp_path / "a.png")
    (tmp_path / "quiz.txt").write_text("a.png | How many? | 2\n")
    boxes = coco(tmp_path, {1: [("cat", [0, 0, 9, 9]), ("cat", [9, 9, 20, 20])]})["path"]
    quiz = f"+data.test.q.path={tmp_path / 'quiz.txt'}", "+data.test.q.format=examples.new_format.Quiz"
    count = f"+data.train.c.path={boxes}", "+data.train.c.task=examples.new_task.Count"
    metric = "+data.test.q.metrics=[{_target_:examples.new_metric.Near,tolerance:1}]"
    results = train(
        tmp_path / "run", "data=custom", *quiz, *count, metric, "data.steps_per_epoch=30", "logger=[csv,tensorboard]"
    )
    assert results["test/q/Near"] == 1 and list(tmp_path.rglob("events.out.tfevents.*"))
    assert all(len(file.read_text().splitlines()) < 40 for file in (ROOT / "examples").glob("new_*.py"))

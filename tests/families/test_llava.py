import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessor, LlavaProcessor

from lit_mm.families.spec import tiny_tokenizer
from lit_mm.models.recipes import Tiny
from tests.support import chat, module, picture, supervised, train, write_json

# As LLaVA 1.5's own, it puts a turn's images first and writes nothing after an answer.
TEMPLATE = (
    "{% for m in messages %}{{ m.role.upper() + ': ' }}"
    "{% for p in m.content if p.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text + ' ' }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def checkpoint(tmp_path):
    images = CLIPImageProcessor(size={"shortest_edge": 64}, crop_size={"height": 64, "width": 64})
    processor = LlavaProcessor(images, tiny_tokenizer(), 16, "default", TEMPLATE, num_additional_image_tokens=1)
    processor.save_pretrained(tmp_path / "llava")
    Tiny(64, 16).build().save_pretrained(tmp_path / "llava")
    picture(tmp_path / "a.png", (192, 96))
    write_json(tmp_path / "chat.json", [chat("What is it?\n<image>", "A box.", image="a.png")])
    return processor


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-5), (False, 0.05)])
def test_a_llava_checkpoint_gets_its_own_ids_and_crop_and_learns_to_stop(tmp_path, checkpoint, exact, tolerance):
    data = module(
        test={"c": {"path": tmp_path / "chat.json"}}, processor=str(tmp_path / "llava"), exact_pixels=exact, pad_to=1
    )
    batch = next(iter(data.test_dataloader()[0]))
    text = "USER: <image>\nWhat is it? ASSISTANT: A box.<|im_end|> "
    theirs = checkpoint(text=text, images=Image.open(tmp_path / "a.png"), return_tensors="pt")
    assert batch.input_ids.tolist() == theirs["input_ids"].tolist()
    assert supervised(data.tokenizer, batch.labels[0]) == [" A box.<|im_end|>"]
    torch.testing.assert_close(batch.pixel_values(), theirs["pixel_values"], atol=tolerance, rtol=0)


def test_a_llava_checkpoint_trains_by_name(tmp_path, checkpoint):
    entry = [f"+data.{stage}.c.path={tmp_path / 'chat.json'}" for stage in ("train", "val")]
    results = train(
        tmp_path / "run",
        "model=llava",
        f"model.name={tmp_path / 'llava'}",
        "model.lr=1e-2",
        "data=custom",
        *entry,
        "+data.val.c.overlap=keep",
        "data.steps_per_epoch=8",
        "validate_first=true",
    )
    assert results["val/c/loss"] < results["before/c/loss"] - 1

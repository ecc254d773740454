import pytest
import torch
import transformers
from PIL import Image

from lit_mm.families.tiny import tiny_tokenizer
from tests.support import chat, module, picture, supervised, write_json


def llava_next():
    size = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    images = transformers.LlavaNextImageProcessor(**size, image_grid_pinpoints=[[32, 64], [64, 32], [64, 64]])
    return transformers.LlavaNextProcessor(images, tiny_tokenizer(), 16, "default", num_additional_image_tokens=1)


def gemma3():
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<soft>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer().backend_tokenizer,
        extra_special_tokens=names,
        pad_token="<pad>",
        eos_token="<|im_end|>",
    )
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32}), tokenizer, image_seq_length=4
    )


@pytest.mark.parametrize("make", [llava_next, gemma3])
def test_any_other_processor_gives_its_own_inputs(tmp_path, make):
    processor, files = make(), [picture(tmp_path / f"{n}.png", size) for n, size in enumerate([(90, 40), (50, 50)])]
    path = write_json(tmp_path / "c.json", [chat("<image><image>Which?", "this", image=["0.png", "1.png"])])
    data = module(test={"c": {"path": path}}, processor=processor, template="chatml", pad_to=1)
    (batch,) = data.test_dataloader()[0]
    marker = processor.image_token
    text = f"<|im_start|>user\n{marker}\n{marker}\nWhich?<|im_end|>\n<|im_start|>assistant\nthis<|im_end|>\n"
    theirs, ours = (
        processor(text=[text], images=[list(map(Image.open, files))], return_tensors="pt"),
        batch.model_inputs(),
    )
    assert set(ours) == {*theirs, "labels"} and supervised(data.tokenizer, batch.labels[0]) == ["this<|im_end|>"]
    torch.testing.assert_close({name: ours[name] for name in theirs}, dict(theirs), check_dtype=False)

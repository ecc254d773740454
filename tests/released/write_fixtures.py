"""Write fixtures/ with the code of a case's release. From the repository's root:

    git worktree add ../release COMMIT && rm -r ../release/tests
    PYTHONPATH=../release:. python tests/released/write_fixtures.py CASE ...

Name only new cases. A test that fails is no reason to write a case again: users hold such files.
"""

import gzip
import io
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import lightning as L
import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lit_mm
from tests.released import cases
from tests.released.cases import CASES, FIRST, FIXTURES, LAST_STEP, ROOT, STOP_STEP, WITHOUT_IDS
from tests.support import batches, chat, dump, picture, train, write_json

COLOURS, SHAPES = ("red", "green", "blue"), ("circle", "square", "cross", "ring")
SIZES = ((32, 24), (24, 32), (48, 20))
BATCHES_BEFORE, BATCHES_AFTER = 3, 6


def write_records(folder):
    images = [picture(folder / "images" / f"{n}.png", SIZES[n % 3], seed=n).name for n in range(12)]
    picture(folder / "square.png", (16, 16), seed=12)
    captions, chats, questions, options, flags = [], [], [], [], []
    for n, image in enumerate(images):
        colour, shape = COLOURS[n % 3], SHAPES[n % 4]
        texts = [f"a {colour} {shape}" + " and a box" * (n * 5 % 7), f"the {shape} is {colour}"]
        captions += [{"image": image, "caption": text} for text in texts]
        turns = ["<image>What is this?", f"a {shape}", "What colour?", colour][: 4 if n % 2 else 2]
        chats.append(chat(*turns, id=f"chat{n}", image=image))
        answers = ["red", "red", colour]
        questions.append({"question_id": n, "image": image, "question": f"Colour of the {shape}?", "answers": answers})
        options.append({"image": image, "question": "Which colour?", "options": COLOURS, "answer": "ABC"[n % 3]})
        flags.append(flagged_chat(image, shape, colour, *(("loss", False, True), ("weight", 0, 1))[n % 2]))
    chats.append(chat("Say yes.", "yes", id="text"))
    chats.append(chat("<image><image>Which is red?", "the left one", id="pair", image=images[:2]))
    write_json(folder / "captions.jsonl", captions)
    for name, records in {"chats": chats, "questions": questions, "options": options, "flags": flags}.items():
        write_json(folder / f"{name}.json", records)
    write_instances(folder / "instances.json", images[:9])
    write_instances(folder / "instances_test.json", images[9:])


def write_second_records(folder):
    """All without ids. Each exclude file names the records 1, 4 and 7 by the keys that the release gives them."""
    pairs = [
        {"image": "square.png", "prompt": f"Is it a {shape}?", "chosen": f"a {colour} {shape}", "rejected": "no"}
        for shape in SHAPES
        for colour in COLOURS[:2]
    ]
    write_json(folder / "pairs.jsonl", pairs)
    for name, numbers in (("labels", range(10)), ("labels_test", range(10, 12))):
        shapes = ("circle", "cross", "ring")
        rows = [f"images/{n}.png,{shapes[n % 3]}\n" for n in numbers]
        (folder / f"{name}.csv").write_text("image,label\n" + "".join(rows), encoding="utf-8")
    for name in WITHOUT_IDS:
        keys = [sample["key"] for sample in dump(folder / f"{name}.json")][1:8:3]
        write_json(folder / "exclude" / f"{name}.json", {"version": 1, "entry": name, "keys": keys})


def flagged_chat(image, shape, colour, flag, off, on):
    """Two rounds, of which the first answer is marked as not to be learnt."""
    messages = [
        {"role": "user", "content": "<image>What is this?"},
        {"role": "assistant", "content": f"a {shape}", flag: off},
        {"role": "user", "content": "What colour?"},
        {"role": "assistant", "content": colour, flag: on},
    ]
    return {"messages": messages, "images": [image]}


def write_instances(path, images):
    """Three boxes an image, two of them of one category, so that a shot's key does not tell its box."""
    ids = [int(Path(image).stem) for image in images]
    annotations = [
        {"image_id": n, "category_id": (n + place // 2) % 4, "bbox": [1 + 4 * place, 2 + n % 5, 10, 9 + place]}
        for n in ids
        for place in range(3)
    ]
    content = {
        "images": [{"id": n, "file_name": image} for n, image in zip(ids, images, strict=True)],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in enumerate(SHAPES)],
    }
    write_json(path, content)


def write_clips(folder):
    """4 seconds at 4 frames a second, as a file and as a folder. Frame n has the grey value 15n."""
    (folder / "clip").mkdir()
    with av.open(folder / "clip.mp4", "w") as container:
        stream = container.add_stream("mpeg4", 4, width=32, height=32, bit_rate=10**6)
        for number in range(16):
            pixels = np.full((32, 32, 3), 15 * number, np.uint8)
            Image.fromarray(pixels).save(folder / "clip" / f"{number}.png")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    spans = {"all grey": {}, "dark": {"start": 0, "end": 2}, "light": {"start": 2, "end": 4}}
    records = [
        chat("<video>What is shown?", answer, video=video, fps=4, **times)
        for video in ("clip.mp4", "clip")
        for answer, times in spans.items()
    ]
    write_json(folder / "clips.json", records)


def byte_tokenizer(**image_tokens):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<|im_end|>", extra_special_tokens=image_tokens
    )


LAYERS = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
TOWER = {**LAYERS, "image_size": 16, "patch_size": 8}


def language_shape(tokenizer):
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return {**LAYERS, **ids, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.3}


def llava_next():
    tokenizer, grids = byte_tokenizer(image_token="<image>"), [[16, 32], [32, 16], [32, 32]]
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}, image_grid_pinpoints=grids
    )
    config = transformers.LlavaNextConfig(
        vision_config=transformers.CLIPVisionConfig(**TOWER),
        text_config=transformers.LlamaConfig(**language_shape(tokenizer)),
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=grids,
        vision_feature_layer=-1,
    )
    processor = transformers.LlavaNextProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)
    return transformers.LlavaNextForConditionalGeneration(config), processor


def gemma3():
    tokenizer = byte_tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>")
    config = transformers.Gemma3Config(
        vision_config=transformers.SiglipVisionConfig(**TOWER, vision_use_head=False),
        text_config=transformers.Gemma3TextConfig(**language_shape(tokenizer), head_dim=4, query_pre_attn_scalar=4),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    return transformers.Gemma3ForConditionalGeneration(config), processor


def write_inputs(commit):
    """Datasets and models are made once: every case's fingerprints and weights depend on them."""
    if not (FIXTURES / "data").exists():
        write_records(FIXTURES / "data")
        write_clips(FIXTURES / "data")
    if commit != FIRST and not (FIXTURES / "data/exclude").exists():
        write_second_records(FIXTURES / "data")
    for make in (llava_next, gemma3):
        if not (folder := FIXTURES / "models" / make.__name__).exists():
            torch.manual_seed(0)
            for part in make():
                part.save_pretrained(folder)


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield cases.copy_inputs(Path(folder).resolve())


def record(name, observation, content):
    """As JSON with each innermost list on one line."""
    text = re.sub(
        r"(?<= )\[\n[^][{}]*?\n *\]",
        lambda found: json.dumps(json.loads(found[0])),
        json.dumps(content, indent=1),
    )
    (FIXTURES / name / f"{observation}.json").write_text(text + "\n", encoding="utf-8")


def pack_checkpoint(name, root):
    checkpoint, packed = torch.load(cases.last_checkpoint(name, root), weights_only=True), io.BytesIO()
    assert checkpoint["global_step"] == STOP_STEP
    torch.save(cases.with_root(checkpoint, root, ROOT), packed)
    (FIXTURES / name / "last.ckpt.gz").write_bytes(gzip.compress(packed.getvalue(), mtime=0))


class Preempt(L.Callback):
    """Ends the run as a scheduler would."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == STOP_STEP:
            os.kill(os.getpid(), signal.SIGTERM)


def write_state(name):
    """The batches are those that the same loader goes on to give, so they do not depend on loading a state."""
    with scratch() as root:
        data = cases.datamodule(name, root, run_dir=str(root / "manifest"))
        batches(data, BATCHES_BEFORE)
        torch.save(data.state_dict(), FIXTURES / name / "state.pt")
        record(name, "batches", [cases.described(batch) for batch in batches(data, BATCHES_AFTER)])
        for file in root.glob("manifest/novel_sample_dict*.json"):
            (FIXTURES / name / file.name).write_bytes(file.read_bytes())


def write_case(name):
    write_state(name)
    with scratch() as root:
        with suppress(SystemExit):
            preempting = "+trainer.callbacks=[{_target_:__main__.Preempt}]"
            train(root / "runs" / name, *cases.command_line(name, root), preempting)
        pack_checkpoint(name, root)
    for observe in (cases.resume, cases.score, cases.export):
        with scratch() as root:
            record(name, observe.__name__, observe(name, root))
    assert cases.recorded(name, "resume")["global_step"] == LAST_STEP


def write_own_module():
    with scratch() as root:
        torch.manual_seed(0)
        cases.fit_own_module(root, STOP_STEP)
        pack_checkpoint("own_module", root)
    with scratch() as root:
        record("own_module", "resume", cases.resume_own_module(root))


def main(names):
    checkout = Path(lit_mm.__file__).parent.parent
    for name in names:
        commit = CASES[name].commit if name in CASES else FIRST
        if subprocess.run(["git", "diff", "--quiet", commit, "--", "lit_mm", "conf"], cwd=checkout).returncode:
            sys.exit(f"{checkout} differs from the release of {name}. Put a checkout of {commit} first on PYTHONPATH.")
        write_inputs(commit)
        (FIXTURES / name).mkdir(exist_ok=True)
        if name == "own_module":
            write_own_module()
        else:
            write_case(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LIT_MM_CACHE"] = cache
        main(sys.argv[1:])

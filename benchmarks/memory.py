"""The peak memory of `lit-mm train` with a random model of 1.2 billion parameters that is saved to disk.

It is the peak resident set (Linux's VmHWM) of each training process, less the resident set after the imports. So it
counts the pages of mapped files that the process has touched, as well as its own memory.
"""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import torch
import transformers
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image

from lit_mm.families.spec import tiny_tokenizer

TOKENS = 256
LORA = "model.lora_rank=8", "model.dtype=bfloat16"
STEPS = {"bfloat16": LORA, "4 bits": (*LORA, "model.quantize=nf4")}
FSDP = "trainer=fsdp", "trainer.devices=4", "+callbacks.peak.only_loading=true"
LOADS = {
    "all in float32": (("model.freeze=[]",), 4),
    "LoRA in bfloat16": (LORA, 2),
    "from the adapters": ((*LORA, "init_from=${run_dir}/../bfloat16_4_bits/checkpoints/last.ckpt"), 2),
}
"""The overrides, and the bytes per parameter of the whole model as it is held."""


class Peak(Callback):
    """Writes the process's peak into the run's folder, after the last step or before the first."""

    def __init__(self, only_loading: bool = False) -> None:
        for name in ("peft", "bitsandbytes", "transformers.models.llava.modeling_llava"):
            import_module(name)
        self.only_loading, self.imports = only_loading, _status("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.only_loading:
            self.on_train_end(trainer, module)
            trainer.strategy.barrier()
            sys.exit()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch, batch_idx: int) -> None:
        assert batch.input_ids.shape == (1, TOKENS), batch.input_ids.shape

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        Path(trainer.default_root_dir, f"peak{trainer.global_rank}").write_text(str(_status("VmHWM") - self.imports))


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def save_model(scratch: Path) -> int:
    """A LLaVA of a ViT-B/32 and a Llama of 22 layers, once in bfloat16 and once in float32. Gives its parameters."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(), tokenizer, 32, "default", num_additional_image_tokens=1
    )
    text = transformers.LlamaConfig(
        vocab_size=32_000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(), text_config=text, image_token_index=processor.image_token_id
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for dtype in ("bfloat16", "float32"):
        processor.save_pretrained(scratch / dtype)
        model.to(getattr(torch, dtype)).save_pretrained(scratch / dtype)
    return model.num_parameters()


def save_data(scratch: Path) -> None:
    Image.effect_noise((224, 224), 60).convert("RGB").save(scratch / "noise.png")
    record = {"image": "noise.png", "caption": "a red box " * TOKENS}
    (scratch / "captions.jsonl").write_text(f"{json.dumps(record)}\n" * 2)


def peaks(scratch: Path, stored: str, name: str, *overrides: str) -> list[int]:
    """Of each rank. The second step is the first that has the optimizer's state from its start."""
    folder = scratch / "runs" / f"{stored} {name}".replace(" ", "_")
    settings = (
        *("model=hf", f"model.name={scratch / stored}", "model.gradient_checkpointing=true", f"run_dir={folder}"),
        *("data=custom", f"+data.train.noise.path={scratch / 'captions.jsonl'}", "data.template=chatml"),
        *("data.batch_size=1", f"data.max_length={TOKENS}", "data.num_workers=0"),
        *("trainer.accelerator=cpu", "trainer.max_steps=2", "+callbacks.peak._target_=benchmarks.memory.Peak"),
    )
    done = subprocess.run([sys.executable, "-m", "lit_mm", "train", *settings, *overrides], capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode()[-3000:])
    return [int(path.read_text()) for path in sorted(folder.glob("peak*"))]


def main(data: Path, scratch: Path) -> None:
    parameters = save_model(scratch)
    save_data(scratch)
    print(f"{parameters:,} parameters")
    for stored in ("bfloat16", "float32"):
        for name, overrides in STEPS.items():
            (peak,) = peaks(scratch, stored, name, *overrides)
            print(f"stored in {stored}, LoRA steps in {name}: {peak / parameters:.2f} bytes per parameter", flush=True)
        for name, (overrides, size) in LOADS.items():
            share = max(peaks(scratch, stored, name, *FSDP, *overrides)) / (size * parameters)
            print(f"stored in {stored}, loading on 4 ranks, {name}: {share:.0%} of the model on a rank", flush=True)

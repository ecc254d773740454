"""Tokens per second and peak memory of `lit-mm train` beside TRL with Liger, and the time of its test loop.

    python -m benchmarks.training DATA [CASE ...] [KEY=VALUE ...]

DATA is a folder with coco/ and sroie/. Each KEY=VALUE is one more override for lit-mm. The models have random weights
in Qwen3-VL's shapes, with the tower and the projector frozen. Tokens are real positions, without padding. A lit_mm on
PYTHONPATH is measured in place of this one. The seconds until a case is warm depend on what torch's compile cache
holds: point TORCHINDUCTOR_CACHE_DIR at an empty folder to time a first run.
"""

import argparse
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.made_up import IMAGE, SHAPES, TOKENIZER_OF, write_chats, write_model

CHATS = 6000
RUN_STEPS = 1000
"""The length that each run is set up for. lit_mm would not compile a short one."""
PROFILED_STEPS = 2
LORA_RANK = 16
PACKED = ("data.packing=true",)
PLAIN = ("model.attention=sdpa", "model.compile=false")
QLORA = ("model.quantize=nf4", "model.gradient_checkpointing=true")


@dataclass(frozen=True)
class Case:
    about: str
    warm: int = 0
    timed: int = 0
    """Without packing, a multiple of 16: `group_by_length` sorts the samples of that many steps."""
    shape: str = "2b"
    lora: bool = True
    """Else the whole language model trains, in float32 master weights."""
    overrides: tuple[str, ...] = ()
    peer: str | None = None
    """The case of TRL that does the same work."""
    trl_batch: int = 0
    """Above 0, TRL runs the case. These are its fastest batch sizes in 80 GB."""


CASES = {
    "default": Case("2B, LoRA, default settings", 32, 48, peer="trl"),
    "packed": Case("2B, LoRA, packed", 8, 24, overrides=PACKED, peer="trl"),
    "plain": Case("2B, LoRA, SDPA and no compiling", 32, 48, overrides=PLAIN, peer="trl"),
    "trl": Case("2B, LoRA, TRL", 6, 20, trl_batch=16),
    "whole": Case("2B, the whole language model, packed", 8, 24, lora=False, overrides=PACKED, peer="trl_whole"),
    "trl_whole": Case("2B, the whole language model, TRL", 6, 20, lora=False, trl_batch=8),
    "8b": Case("8B, LoRA, packed", 6, 12, "8b", overrides=PACKED, peer="trl_8b"),
    "8b_qlora": Case("8B, QLoRA, gradient checkpointing, packed", 6, 12, "8b", overrides=PACKED + QLORA, peer="trl_8b"),
    "trl_8b": Case("8B, LoRA, TRL", 6, 20, "8b", trl_batch=6),
    "scoring": Case("2B, loss and answer in mode=test. Random weights write each answer to its limit"),
}


@dataclass(frozen=True)
class Job:
    """What the process of one case is told."""

    name: str
    case: Case
    device: str
    model: Path
    folder: Path
    """Holds the job's chats, its run and its result."""
    options: argparse.Namespace
    started: float = 0.0
    """When the process was started, by `time.time`."""

    @property
    def chats(self) -> Path:
        return self.folder / "chats.jsonl"

    @property
    def result(self) -> Path:
        return self.folder / "result.pickle"

    def age(self) -> float:
        return time.time() - self.started

    def wait_for_device(self) -> None:
        import torch

        if self.device == "cuda":
            torch.cuda.synchronize()

    def peak(self) -> "Peak":
        import torch

        if self.device != "cuda":
            return Peak()
        return Peak(torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9)

    def hand_in(self, result: "Training | Scoring") -> None:
        unfinished = self.result.with_suffix(".unfinished")
        unfinished.write_bytes(pickle.dumps(result))
        unfinished.rename(self.result)


@dataclass(frozen=True)
class Peak:
    """Gigabytes of the GPU since the process started. What CUDA graphs hold shows in `reserved`."""

    allocated: float = float("nan")
    reserved: float = float("nan")

    def __str__(self) -> str:
        return f"peak {self.allocated:.1f} GB, {self.reserved:.1f} reserved" if self.allocated > 0 else "no GPU memory"


@dataclass(frozen=True)
class Training:
    """Of the timed steps."""

    steps: int
    tokens: int
    seconds: float
    loss: float
    new_graphs: int
    """How many graphs were compiled during them. Any means that the warm-up was too short."""
    peak: Peak
    until_first_step: float
    """Seconds from the process's start to the end of the first step."""
    until_warm: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    @property
    def step_ms(self) -> float:
        return 1000 * self.seconds / self.steps

    def __str__(self) -> str:
        compiled = f"; {self.new_graphs} graphs were compiled in the timed steps" if self.new_graphs else ""
        return (
            f"{self.speed:,.0f} tokens/s, {self.steps} steps of {self.step_ms:,.0f} ms and "
            f"{self.tokens / self.steps:,.0f} tokens, {self.peak}, loss {self.loss:.4f}, "
            f"first step after {self.until_first_step:.1f} s, warm after {self.until_warm:.1f} s{compiled}"
        )


@dataclass(frozen=True)
class Scoring:
    samples: int
    seconds: float
    loss: float
    peak: Peak
    until_start: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s for {self.samples} samples, {self.peak}, loss {self.loss:.4f}, "
            f"the loop began after {self.until_start:.1f} s"
        )


# In the process of a case. Libraries are imported late, so that each trainer starts as it would on its own.


class Stopwatch:
    """Follows a run's steps, and ends the process once it has measured. It waits for the device at a span's ends."""

    def __init__(self, job: Job) -> None:
        self.job, self.steps = job, 0
        self.tokens: list[Any] = []
        self.losses: list[Any] = []

    def add_batch(self, tokens: Any, loss: Any) -> None:
        """Tensors stay on the device until the span ends. The losses of a step's batches add up to the step's."""
        self.tokens.append(tokens)
        self.losses.append(loss.detach().clone())

    def end_step(self) -> None:
        self.steps += 1
        warm, timed = self.job.case.warm, self.job.case.timed
        if self.steps == 1:
            self.until_first_step = self.job.age()
        if self.steps == warm:
            self._start_timing()
        elif self.steps == warm + timed:
            self._end_timing()
            if not self.job.options.profile:
                leave()
            self._start_profile()
        elif self.steps == warm + timed + PROFILED_STEPS:
            self._end_profile()
            leave()

    def _start_timing(self) -> None:
        self.tokens, self.losses, self.graphs = [], [], compiled_graphs()
        self.job.wait_for_device()
        self.until_warm, self.began = self.job.age(), time.perf_counter()

    def _end_timing(self) -> None:
        self.job.wait_for_device()
        seconds, steps = time.perf_counter() - self.began, self.job.case.timed
        self.result = Training(
            steps=steps,
            tokens=sum(map(int, self.tokens)),
            seconds=seconds,
            loss=sum(map(float, self.losses)) / steps,
            new_graphs=compiled_graphs() - self.graphs,
            peak=self.job.peak(),
            until_first_step=self.until_first_step,
            until_warm=self.until_warm,
        )
        self.job.hand_in(self.result)

    def _start_profile(self) -> None:
        from torch.profiler import ProfilerActivity, profile

        self.tokens = []
        self.profiler = profile(activities=[getattr(ProfilerActivity, self.job.device.upper())])
        self.profiler.start()

    def _end_profile(self) -> None:
        """On a CPU, torch's operators stand in for kernels."""
        self.job.wait_for_device()
        self.profiler.stop()
        field = "self_device_time_total" if self.job.device == "cuda" else "self_cpu_time_total"
        kernels = [
            (getattr(event, field) / 1000 / PROFILED_STEPS, event.count / PROFILED_STEPS, event.key)
            for event in self.profiler.key_averages()
            if event.device_type.name == self.job.device.upper() and not event.is_user_annotation
        ]
        kernel_ms, launches = sum(ms for ms, _, _ in kernels), sum(count for _, count, _ in kernels)
        lines = [
            f"{self.job.name}: {self.result}",
            f"A profiled step has {sum(map(int, self.tokens)) / PROFILED_STEPS:,.0f} tokens and {launches:,.0f} "
            f"kernels. They take {kernel_ms:,.1f} ms, {kernel_ms / self.result.step_ms:.0%} of a timed step.",
            f"{'ms':>9}{'calls':>7}  kernel",
            *(f"{ms:9.2f}{count:7.0f}  {name[:140]}" for ms, count, name in sorted(kernels, reverse=True)[:30]),
        ]
        with self.job.options.profile.open("a", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n\n")


def compiled_graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def leave() -> NoReturn:
    """End at once, as a trainer that is asked to stop would save a checkpoint. The parent ends the workers."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def own_job() -> Job:
    """A job's process starts in its folder."""
    return pickle.loads(Path("job.pickle").read_bytes())


def timing_callback() -> Any:
    """The `_target_` that lit-mm is given."""
    from lightning.pytorch import Callback

    job = own_job()
    stopwatch = Stopwatch(job)

    class Timing(Callback):
        def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
            stopwatch.add_batch(sum(length for row in batch.lengths for length in row), outputs["loss"])
            if trainer.global_step > stopwatch.steps:
                stopwatch.end_step()

        def on_test_start(self, *_: Any) -> None:
            job.wait_for_device()
            self.until_start, self.began = job.age(), time.perf_counter()

        def on_test_end(self, trainer: Any, *_: Any) -> None:
            job.wait_for_device()
            seconds, loss = time.perf_counter() - self.began, float(trainer.callback_metrics["test/chats/loss"])
            job.hand_in(Scoring(job.options.samples, seconds, loss, job.peak(), self.until_start))
            leave()

    return Timing()


def run_lit_mm() -> None:
    from lit_mm.cli import main as lit_mm

    job = own_job()
    if job.name == "scoring":
        settings = ["mode=test", f"data.max_new_tokens={job.options.max_new_tokens}"]
    else:
        settings = [
            "model.freeze=[vision,projector]",
            f"model.lora_rank={LORA_RANK if job.case.lora else 0}",
            f"trainer.max_steps={RUN_STEPS}",
            f"data.steps_per_epoch={RUN_STEPS}",  # An epoch's end would save a checkpoint.
        ]
    sys.argv = [
        *("lit-mm", "train", job.chats.name, "run_dir=run", "model=qwen3_vl", f"model.name='{job.model}'"),
        *("trainer.enable_progress_bar=false", "+callbacks.timing._target_=benchmarks.training.timing_callback"),
        *settings,
        *job.case.overrides,
        *job.options.overrides,
    ]
    print(*sys.argv, flush=True)
    lit_mm()


def run_trl() -> None:
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    job = own_job()
    stopwatch, on_gpu = Stopwatch(job), job.device == "cuda"
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan again for each new length, which slows TRL down.

    class CountingTrainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
            tokens = inputs["attention_mask"].sum()
            loss = super().training_step(model, inputs, *rest, **options)
            stopwatch.add_batch(tokens, loss)
            return loss

    class Timing(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stopwatch.end_step()

    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.bfloat16, use_kernels=False)
    model.to(job.device).requires_grad_(False)
    adapters = None
    if job.case.lora:
        projections = r"model\.language_model\.layers\..*_proj"
        adapters = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=projections)
    else:
        model.model.language_model.to(torch.float32).requires_grad_(True)
    settings = SFTConfig(
        output_dir="run",
        max_steps=RUN_STEPS,
        per_device_train_batch_size=job.case.trl_batch,
        max_length=None,
        assistant_only_loss=True,
        bf16=True,
        gradient_checkpointing=False,
        use_liger_kernel=on_gpu,
        use_cpu=not on_gpu,
        dataloader_num_workers=min(12, os.cpu_count() or 1) if on_gpu else 0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = CountingTrainer(
        model=model,
        args=settings,
        train_dataset=trl_dataset(job.chats),
        processing_class=AutoProcessor.from_pretrained(job.model),
        peft_config=adapters,
        callbacks=[Timing()],
    )
    trainer.train()


def trl_dataset(chats: Path) -> Any:
    import datasets

    records = [json.loads(line) for line in chats.read_text(encoding="utf-8").splitlines()]
    messages = [
        [
            {"role": "assistant" if said["from"] == "gpt" else "user", "content": said["value"].removeprefix(IMAGE)}
            for said in record["conversations"]
        ]
        for record in records
    ]
    columns = {"messages": messages, "image": [record["image"] for record in records]}
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def build_model() -> None:
    job = own_job()
    write_model(SHAPES[job.case.shape], job.model, job.options.tokenizer, job.device)
    leave()


# In the process that the user started.


class CaseFailed(Exception):
    """Its message is the end of the process's output."""


def run_process(function: str, job: Job) -> Training | Scoring | None:
    """Call one of this module's functions in a new process, and print its result as soon as there is one."""
    (job.folder / "job.pickle").write_bytes(pickle.dumps(replace(job, started=time.time())))
    users_paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    paths = os.pathsep.join([*users_paths, str(Path(__file__).absolute().parents[1])])
    environment = {"LIT_MM_CACHE": str(job.folder / "cache"), **os.environ, "PYTHONPATH": paths}
    command = [sys.executable, "-u", "-c", f"from benchmarks.training import {function}; {function}()"]
    log, result, deadline = job.folder / "log.txt", None, time.monotonic() + job.options.timeout
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=job.folder, env=environment, stdout=output, stderr=output, preexec_fn=os.setpgrp
        )
    try:
        is_running = True
        while is_running:
            time.sleep(0.1)
            is_running = process.poll() is None and time.monotonic() < deadline
            if result is None and job.result.exists():
                result = pickle.loads(job.result.read_bytes())
                print(f"{job.name}: {result}", flush=True)
        status = process.returncode
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # Its group: the workers of its loader and of the compiler.
        process.wait()
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    if status != 0:
        cause = f"it ran for more than {job.options.timeout:g} s" if status is None else f"exit status {status}"
        message = "\n  ".join([cause, *(lines if job.options.verbose else lines[-25:])])
        if result is None:
            raise CaseFailed(message)
        print(f"{job.name}: no profile: {message}", flush=True)
        return result
    for line in lines:
        if job.options.verbose or line.startswith("warning:"):  # Such as that the run took the plain path.
            print(f"  {line}", flush=True)
    return result


def sized(case: Case, device: str, options: argparse.Namespace) -> Case:
    if device != "cuda":
        batch = ("data.batch_size=1",) if PACKED[0] in case.overrides else ()
        case = replace(case, shape="shrunken", warm=1, timed=2, overrides=case.overrides + batch)
        case = replace(case, trl_batch=min(case.trl_batch, 2))
    return replace(case, warm=options.warm or case.warm, timed=options.timed or case.timed)


def measure(name: str, device: str, options: argparse.Namespace) -> Training | Scoring:
    case = sized(CASES[name], device, options)
    with tempfile.TemporaryDirectory(dir=options.work, prefix=f"{name}-") as folder:
        job = Job(name, case, device, options.work / "models" / case.shape, Path(folder), options)
        write_chats(options.data, job.chats, options.samples if name == "scoring" else CHATS)
        if not job.model.is_dir():
            began = time.monotonic()
            run_process("build_model", job)
            print(f"Built the {case.shape} model in {time.monotonic() - began:.0f} s.", flush=True)
        result = run_process("run_trl" if case.trl_batch else "run_lit_mm", job)
    if result is None:
        raise CaseFailed("the run ended before its last timed step.")
    return result


def print_table(results: dict[str, Training]) -> None:
    print("\n| case | tokens/s | ms a step | peak GB | reserved GB | warm after, s | speed / TRL's | memory / TRL's |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, own in results.items():
        peer = results.get(CASES[name].peer or "")
        ratios = (own.speed / peer.speed, own.peak.allocated / peer.peak.allocated) if peer else (None, None)
        cells = [f"{own.speed:,.0f}", f"{own.step_ms:,.0f}", f"{own.peak.allocated:.1f}", f"{own.peak.reserved:.1f}"]
        cells += [f"{own.until_warm:.0f}", *(f"{ratio:.2f}×" if ratio else "" for ratio in ratios)]
        print(f"| {CASES[name].about} |", *(f"{'' if 'nan' in cell else cell} |" for cell in cells))


def measure_all(options: argparse.Namespace) -> bool:
    """Whether every case gave a result."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print(
            "No GPU: a shrunken model runs a few steps, and TRL runs without Liger. The figures say nothing of speed."
        )
    elif any(CASES[name].trl_batch for name in options.cases) and not find_spec("liger_kernel"):
        print('TRL\'s cases will fail without Liger: pip install -e ".[benchmarks]"')
    options.samples = options.samples or (512 if device == "cuda" else 8)
    options.work.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.cases:
        try:
            results[name] = measure(name, device, options)
        except (CaseFailed, OSError) as error:
            print(f"{name} failed: {error}", flush=True)
    if trained := {name: result for name, result in results.items() if name != "scoring"}:
        print_table(trained)  # type: ignore[arg-type]
    return results.keys() == set(options.cases)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def parse(words: Sequence[str]) -> argparse.Namespace:
    listed = "\n".join(f"  {name:<11}{case.about}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training",
        description=__doc__,
        epilog=f"cases:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=full_path, metavar="DATA")
    add("words", nargs="*", metavar="CASE | KEY=VALUE", help="default: every case")
    add("--work", type=full_path, metavar="DIR", help="keeps the models between calls: 4 GB for 2B, 18 GB for 8B")
    add("--tokenizer", type=full_path, metavar="FILE", help=f"a copy of the tokenizer.json of {TOKENIZER_OF}")
    add("--warm", type=positive, metavar="N", help="steps before the timed ones; default: the case's own")
    add("--timed", type=positive, metavar="N", help="timed steps; default: the case's own")
    add("--samples", type=positive, metavar="N", help="for scoring; default: 512, or 8 without a GPU")
    add("--max-new-tokens", type=positive, default=64, metavar="N", help="for scoring; default: 64")
    add("--profile", type=full_path, metavar="FILE", help="append the top kernels of two further steps to this file")
    add("--timeout", type=float, default=float("inf"), metavar="SECONDS", help="give up a case after this long")
    add("--verbose", action="store_true", help="print all that each case printed")
    options = parser.parse_intermixed_args(words)
    options.overrides = [word for word in options.words if "=" in word]
    options.cases = list(dict.fromkeys(word for word in options.words if "=" not in word)) or list(CASES)
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}. Choose from: {' '.join(CASES)}")
    if max(options.warm or 0, options.timed or 0) >= (most := RUN_STEPS // 2 - PROFILED_STEPS):
        parser.error(f"--warm and --timed must each be below {most}, as a run has {RUN_STEPS} steps.")
    if options.tokenizer and not options.tokenizer.is_file():
        parser.error(f"{options.tokenizer} is not a file.")
    return options


def main(data: Path, scratch: Path) -> None:
    measure_all(parse([str(data), "--work", str(scratch)]))


def from_command_line() -> None:
    options = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the running case is ended too.
    with tempfile.TemporaryDirectory() as scratch:
        options.work = options.work or Path(scratch)
        sys.exit(not measure_all(options))


if __name__ == "__main__":
    # Jobs and results are pickled, so their classes need the name under which a case's process imports them.
    from benchmarks import training

    training.from_command_line()

"""Lightning, a plain loop and transformers' Trainer over one pipeline. Run under torchrun, this file is the ranks."""

import json
import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoProcessor, LlavaForConditionalGeneration, TrainerCallback, TrainingArguments

from examples import lightning_loop, plain_loop, transformers_trainer
from lit_mm import Batch, Pipeline, PipelineTrainer
from lit_mm.demo.model import tiny_model
from lit_mm.errors import ConfigError, LitMMWarning
from tests.support import ROOT, captions, coco, jsonl, keys_of, python, warm_python

STOP, END = 4, 7
# The stop is in the middle of the second epoch. The val entry's last batch leaves the second rank a filler.
OPTIONS = {"steps_per_epoch": 3, "num_workers": 0, "eval_batch_size": 50}
both_layouts = pytest.mark.parametrize("packing", [False, True], ids=["unpacked", "packed"])


def weights_of(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


@contextmanager
def watching():
    """The keys that reach the model in each optimizer step, and the weights after the last."""
    seen, waiting, model_inputs = SimpleNamespace(steps=[], weights=None), [], Batch.model_inputs

    models = []

    def recording(batch, *arguments, **options):
        if torch.is_grad_enabled():
            waiting.extend(keys_of([batch]))
        return model_inputs(batch, *arguments, **options)

    def called(module, _):
        if isinstance(module, LlavaForConditionalGeneration):
            models[:] = [module]

    def stepped(*_):
        seen.steps.append(sorted(waiting))
        waiting.clear()
        seen.weights = weights_of(models[0])

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_post_hook(stepped):
        patch.setattr(Batch, "model_inputs", recording)
        with register_module_forward_pre_hook(called):
            yield seen


def run(example, folder, packing, *limits):
    with watching() as seen:
        for limit in limits:
            result = example.main(limit, str(folder), packing=packing, **OPTIONS)
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
    return {**vars(seen), "result": result}


def run_as_rank(folder):
    runs = {}
    for packing in (False, True):
        runs["plain", packing] = run(plain_loop, folder / f"plain_{packing}", packing, STOP, END)
        runs["trainer", packing] = run(transformers_trainer, folder / f"trainer_{packing}", packing, STOP, END)
    torch.save(runs, folder / f"{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    """Runs that are never interrupted."""
    return {packing: run(lightning_loop, tmp_path_factory.mktemp("whole"), packing, END) for packing in (False, True)}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, demo):
    folder = tmp_path_factory.mktemp("ranks")
    launch = "-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    warm_python(*launch.split(), "--local-addr", "127.0.0.1", __file__, folder, env=environment)
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    for name, found in first.items():
        assert found["result"] == second[name]["result"]
        found["steps"] = [sorted(a + b) for a, b in zip(found["steps"], second[name]["steps"], strict=True)]
    return folder, first


def assert_same_run(found, expected, start=0):
    assert len(expected["steps"]) == END and min(map(len, expected["steps"])) >= 16
    assert found["steps"] == expected["steps"][start:]
    print("largest difference of a weight:", float((found["weights"] - expected["weights"]).abs().max()))
    torch.testing.assert_close(found["weights"], expected["weights"], atol=1e-5, rtol=0)


@pytest.mark.slow
@both_layouts
@pytest.mark.parametrize("name", ["plain", "trainer"])
def test_two_processes_that_resume_take_lightnings_steps_to_its_weights(name, packing, two_ranks, lightning):
    assert_same_run(two_ranks[1][name, packing], lightning[packing])


@pytest.mark.slow
def test_two_processes_give_lightnings_accuracy(two_ranks, lightning):
    runs, expected = two_ranks[1], lightning[False]["result"]
    assert expected > 0  # The packed runs answer nothing right this early.
    assert runs["plain", False]["result"] == pytest.approx(expected)
    assert runs["trainer", False]["result"]["eval_questions_accuracy"] == pytest.approx(expected)


@pytest.mark.slow
@both_layouts
def test_the_trainer_resumes_on_fewer_ranks_and_gives_the_same_scores(packing, two_ranks, lightning, tmp_path, demo):
    folder, runs = two_ranks
    (tmp_path / f"checkpoint-{STOP}").symlink_to(folder / f"trainer_{packing}" / f"checkpoint-{STOP}")
    found = run(transformers_trainer, tmp_path, packing, END)
    assert_same_run(found, lightning[packing], start=STOP)
    assert found["result"] == pytest.approx(runs["trainer", packing]["result"], abs=1e-4)
    assert found["result"]["eval_questions_samples"] == len(json.loads((demo / "vqa_val.json").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "packing"),
    [(lightning_loop, False), (lightning_loop, True), (plain_loop, True), (transformers_trainer, False)],
    ids=["lightning", "lightning, packed", "plain, packed", "trainer"],
)
def test_one_process_that_resumes_takes_lightnings_steps_to_its_weights(example, packing, lightning, tmp_path):
    """The plain loop and the Trainer resume in both layouts on two ranks, above."""
    assert_same_run(run(example, tmp_path, packing, STOP, END), lightning[packing])


@pytest.fixture
def entry(tmp_path):
    return captions(tmp_path, 12)


def pipeline_of(entry, **options):
    return Pipeline(**{"train": {"e": entry}, "processor": "tiny", "num_workers": 0, "batch_size": 2, **options})


def trainer_of(pipeline, folder, model=None, **arguments):
    torch.manual_seed(0)
    args = TrainingArguments(str(folder / "run"), use_cpu=True, disable_tqdm=True, **arguments)
    return PipelineTrainer(model or tiny_model(), args, pipeline=pipeline)


def test_steps_are_numbered_across_epochs_and_weigh_batches_by_their_tokens(entry):
    pipeline = pipeline_of(entry, group_by_length=False)
    steps = [*pipeline.steps(2, accumulation=2), *pipeline.steps(4, accumulation=2)]
    assert [(step.number, step.ends_epoch) for step in steps] == [(1, False), (2, False), (3, True), (4, False)]
    for step in steps:
        tokens = [int((batch.labels != -100).sum()) for batch in step.batches]
        assert step.weights == pytest.approx([count / sum(tokens) for count in tokens])
    assert any(step.weights[0] != 0.5 for step in steps)


def test_steps_refuse_to_start_within_a_step_or_without_the_process_group(entry, monkeypatch):
    pipeline = pipeline_of(entry)
    next(iter(pipeline.train_loader(2)))
    for accumulation in (1, 2):
        with pytest.raises(ConfigError, match="no whole steps"):
            next(pipeline.steps(5, accumulation))
    pipeline.restart()
    assert next(pipeline.steps(5, 2)).number == 1
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="init_process_group"):
        next(pipeline.steps(5, 2))


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_a_run_by_epochs_resumes_with_dropout_and_adam_and_draws_no_batch_twice(lora, entry, tmp_path):
    def train(checkpoint):
        torch.manual_seed(0)
        model, pipeline, epochs = tiny_model(), pipeline_of(entry), []
        model.get_decoder().layers[0].self_attn.attention_dropout = 0.3
        if lora:
            model = get_peft_model(model, LoraConfig(target_modules=r".*language_model.*q_proj"))
        trainer = trainer_of(pipeline, tmp_path, model, num_train_epochs=2, gradient_accumulation_steps=2, save_steps=2)
        trainer.add_callback(recorder := TrainerCallback())
        recorder.on_step_end = lambda args, state, control, **_: epochs.append(state.epoch)
        with watching() as seen:
            trainer.train(checkpoint)
        return seen, epochs, pipeline.counts()["train/e/samples"]

    whole, whole_epochs, whole_drawn = train(None)
    resumed, epochs, drawn = train(tmp_path / "run/checkpoint-2")
    assert resumed.steps == whole.steps[2:] and torch.equal(resumed.weights, whole.weights)
    assert epochs == whole_epochs[2:] == pytest.approx([1, 4 / 3, 5 / 3, 2])
    assert (whole_drawn, drawn) == (24, 16)


def test_a_checkpoint_loads_with_from_pretrained_and_weights_that_fit_nowhere_are_refused(entry, tmp_path):
    trainer, checkpoint = trainer_of(pipeline_of(entry), tmp_path, max_steps=1), tmp_path / "run/checkpoint-1"
    trainer.train()
    assert torch.equal(weights_of(LlavaForConditionalGeneration.from_pretrained(checkpoint)), weights_of(trainer.model))
    smaller = tiny_model()
    del smaller.get_decoder().layers[1]
    with pytest.raises(ConfigError, match="no place for 9 of the checkpoint's weights"):
        trainer_of(pipeline_of(entry), tmp_path, smaller, max_steps=2).train(checkpoint)


def test_a_saved_model_has_the_processor_that_gives_the_prompt_of_training(entry, tmp_path):
    pipeline, folder = pipeline_of({**entry, "prompt": "What?"}, template="vicuna_v1.1", batch_size=1), tmp_path / "a"
    trainer_of(pipeline, tmp_path).save_model(str(folder))
    asked = [{"type": "image", "path": str(tmp_path / "captions/captions0.png")}, {"type": "text", "text": "What?"}]
    (ids,) = AutoProcessor.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": asked}], add_generation_prompt=True, tokenize=True, return_dict=True
    )["input_ids"]
    assert next(iter(pipeline.train_loader())).input_ids[0, : len(ids)].tolist() == list(ids)
    with pytest.warns(LitMMWarning, match="the saved processor .* max_tiles=4"):
        trainer_of(pipeline_of(entry, max_tiles=4), tmp_path).save_model()


def few_shot_pipeline(folder, seed):
    images = {number: [(("cat", "dog")[number % 2], [4, 4, 30, 30])] for number in range(24)}
    entry = {**coco(folder, images), "task": "detection"}
    return pipeline_of(entry, fewshot={"phase": "novel", "novel": ["dog"], "k_shot": 2, "seed": seed})


@pytest.mark.slow
def test_a_resume_trains_on_the_checkpoints_shots(tmp_path):
    def train(seed, checkpoint):
        pipeline = few_shot_pipeline(tmp_path, seed)
        with watching() as seen:
            trainer_of(pipeline, tmp_path, max_steps=3, save_steps=1).train(checkpoint)
        return seen.steps

    other, whole = train(1, None), train(0, None)
    assert train(1, tmp_path / "run/checkpoint-1") == whole[1:] != other[1:]


def test_a_loader_of_other_shots_than_a_loaded_states_refuses_to_go_on(tmp_path):
    saved, resumed = few_shot_pipeline(tmp_path, 0), few_shot_pipeline(tmp_path, 1)
    next(saved.steps(1))
    early = resumed.train_loader()
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ConfigError, match="Load the state first"):
        next(iter(early))
    assert keys_of(next(resumed.steps(2)).batches) == keys_of(next(saved.steps(2)).batches)


def test_evaluation_gives_the_models_own_loss_and_picks_the_best_checkpoint(entry, tmp_path):
    pipeline = pipeline_of(entry, val={"v": entry | {"overlap": "keep"}}, eval_batch_size=5)
    schedule = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_of(pipeline, tmp_path, max_steps=3, learning_rate=0.3, prediction_loss_only=True, **schedule)
    trainer.train()
    losses = [line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line]
    scores = trainer.evaluate()
    (everything,) = pipeline_of(entry, val={"v": entry}, eval_batch_size=12).eval_loaders()["v"]
    assert len(losses) == 3 and scores["eval_v_samples"] == 12
    assert scores["eval_loss"] == scores["eval_v_loss"] == min(losses) < losses[-1]
    assert scores["eval_loss"] == pytest.approx(trainer.model(**everything.model_inputs()).loss.item(), rel=1e-5)


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_predict_writes_each_samples_text(stage, entry, tmp_path):
    pipeline = pipeline_of(entry, **{stage: {"t": {**entry, "max_new_tokens": 3}}}, eval_batch_size=5)
    output = trainer_of(pipeline, tmp_path).predict(stage)
    written = {line["key"]: line["prediction"] for line in jsonl(tmp_path / "run/predictions/t.jsonl")}
    assert written == {key: prediction.text for key, prediction in output.predictions["t"].items()}
    assert list(written) == [f"t/{number}" for number in range(12)]
    assert ("test_loss" in output.metrics) == (stage == "test")


def test_a_checkpoint_that_cannot_be_continued_exactly_is_refused(entry, tmp_path):
    trainer_of(pipeline_of(entry), tmp_path, max_steps=1).train()
    with pytest.raises(ConfigError, match=r"checkpoint-1: .*use batch_size=2"):
        trainer_of(pipeline_of(entry, batch_size=3), tmp_path, max_steps=2).train(True)
    with pytest.raises(ConfigError, match="seed was 0 and is now 1"):
        trainer_of(pipeline_of(entry, seed=1), tmp_path, max_steps=2).train(True)
    trainer_of(pipeline_of(entry), tmp_path, max_steps=2, save_only_model=True).train()
    with pytest.raises(ConfigError, match=r"checkpoint-2: it has no pipeline_state\.pt"):
        trainer_of(pipeline_of(entry), tmp_path, max_steps=3).train(True)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"per_device_train_batch_size": 3}, "pass batch_size=3 to Pipeline"),
        ({"per_device_eval_batch_size": 3}, "pass eval_batch_size=3 to Pipeline"),
        ({"dataloader_num_workers": 3}, "pass num_workers=3 to Pipeline"),
        ({"data_seed": 3}, "pass seed=3 to Pipeline"),
        ({"data_seed": 0}, "pass seed=0 to Pipeline"),
        ({"train_sampling_strategy": "sequential"}, "group_by_length"),
        ({"auto_find_batch_size": True}, "Pipeline's batch_size"),
        ({"label_smoothing_factor": 0.1}, "your own loop"),
        ({"accelerator_config": {"split_batches": True}}, "Remove split_batches"),
        ({"eval_strategy": "epoch"}, "no val entry"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_with_the_fix(arguments, fix, entry, tmp_path):
    with pytest.raises(ConfigError, match=fix):
        trainer_of(pipeline_of(entry, seed=1), tmp_path, **arguments)


@pytest.mark.parametrize("arguments", [{"remove_unused_columns": False}, {"dataloader_drop_last": True}, {"seed": 5}])
def test_an_argument_without_effect_on_the_data_is_warned_about(arguments, entry, tmp_path):
    with pytest.warns(LitMMWarning, match=next(iter(arguments))):
        trainer_of(pipeline_of(entry), tmp_path, **arguments)


@pytest.mark.filterwarnings("error::lit_mm.errors.LitMMWarning")
def test_arguments_that_agree_with_the_pipeline_pass_in_silence(entry, tmp_path):
    trainer = trainer_of(pipeline_of(entry, seed=5), tmp_path, per_device_train_batch_size=2, seed=5, data_seed=5)
    assert trainer.args.per_device_eval_batch_size == 2


@pytest.mark.slow
def test_a_pipeline_that_names_no_number_of_workers_takes_the_trainers(entry, tmp_path):
    trainer = trainer_of(pipeline_of(entry, num_workers=None), tmp_path, dataloader_num_workers=2)
    others = set(multiprocessing.active_children())
    trainer.get_train_dataloader().next_batch()
    assert len(set(multiprocessing.active_children()) - others) == 2
    trainer.pipeline.close()


@pytest.mark.parametrize("name", ["train_dataset", "eval_dataset", "data_collator", "compute_metrics"])
def test_what_the_pipeline_replaces_is_refused(name, entry):
    with pytest.raises(ConfigError, match=f"takes no {name}"):
        PipelineTrainer(tiny_model(), pipeline=pipeline_of(entry), **{name: []})


@pytest.mark.slow
def test_the_import_needs_no_lightning_and_a_missing_accelerate_names_the_extra():
    code = """
import sys
sys.modules["accelerate"] = sys.modules["peft"] = None
from lit_mm import PipelineTrainer
assert "lightning" not in sys.modules
PipelineTrainer(pipeline=None)
"""
    assert python("-c", code, check=False).stderr.endswith('pip install ".[trainer]", or pip install accelerate.\n')


if __name__ == "__main__":
    run_as_rank(Path(sys.argv[1]))

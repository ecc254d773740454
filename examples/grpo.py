"""Reinforcement learning with an entry's metric as the reward, through TRL's GRPO. It needs the extra `trl`.

python examples/grpo.py [--seed N] [--shuffle-rewards]

A tiny model first trains on all of the demo's questions, until it begins to count shapes. GRPO then sees no true
answer, only the accuracy of the model's own. The last line has the accuracy of counting on the test, before and after.
"""

import argparse
import random
from collections.abc import Callable

import torch
from transformers import TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from lit_mm import Pipeline, PipelineTrainer, grpo_inputs
from lit_mm.demo import demo_folder
from lit_mm.demo.model import tiny_model

DATA = {"processor": "tiny", "max_tiles": 1, "num_workers": 0}
RUN = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "save_strategy": "no", "disable_tqdm": True}


def shuffled(reward: Callable) -> Callable:
    """The control: the same rewards, given to other answers."""

    def shuffled_reward(**columns: object) -> list[float]:
        values = reward(**columns)
        return random.sample(values, len(values))

    return shuffled_reward


def train_partly(model: torch.nn.Module, judge: PipelineTrainer, seed: int) -> None:
    """On true answers, until the model counts rightly on 60% of the val images. Chance is a third."""
    questions = {"path": demo_folder() / "vqa_train.json", "ignore": ["kind"]}
    pipeline = Pipeline(train={"questions": questions}, batch_size=16, seed=seed, **DATA)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in pipeline.steps(until=1000):
        for batch, weight in step:
            (model.train()(**batch.to(model.device).model_inputs()).loss * weight).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.number % 20 == 0 and judge.evaluate()["eval_count_accuracy"] >= 0.6:
            return


def main(seed: int = 0, shuffle_rewards: bool = False, steps: int = 200, folder: str = "runs/grpo") -> tuple:
    counting = {
        split: {"count": {"path": demo_folder() / f"vqa_{split}.json", "where": {"kind": "count"}, "overlap": "drop"}}
        for split in ("train", "val", "test")
    }
    pipeline = Pipeline(**counting, seed=seed, **DATA)
    torch.manual_seed(seed)
    model = tiny_model()
    judge = PipelineTrainer(model, TrainingArguments(f"{folder}/scores", **RUN), pipeline=pipeline)
    train_partly(model, judge, seed)
    before = judge.predict().metrics["test_count_accuracy"]

    inputs = grpo_inputs(pipeline)
    if shuffle_rewards:
        inputs["reward_funcs"] = list(map(shuffled, inputs["reward_funcs"]))
    settings = GRPOConfig(
        folder,
        max_steps=steps,
        num_generations=4,
        per_device_train_batch_size=128,  # 32 questions, with 4 answers to each
        max_completion_length=6,
        learning_rate=5e-4,  # A pretrained model needs about 1e-6.
        activation_checkpointing=False,
        logging_steps=20,
        seed=seed,
        **RUN,
    )
    trainer = GRPOTrainer(model, args=settings, **inputs)
    trainer.train()
    trainer.save_model()

    after = judge.predict().metrics["test_count_accuracy"]
    print(f"Saved in {folder}. Test accuracy: {before:.2f} -> {after:.2f}")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffle-rewards", action="store_true", help="as a control, which should gain nothing")
    main(**vars(parser.parse_args()))

"""Direct preference optimization (DPO): the loss and the scores of each pair of answers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from lit_mm.batches.pairs.batch import PairBatch
from lit_mm.families.family import WeightParts
from lit_mm.models.towers import one_tower_pass
from lit_mm.pipeline.pipeline import Pipeline
from lit_mm.pipeline.producers import OpenEntry
from lit_mm.training.losses.sample_losses import SampleLosses

SCORES = (
    *("reward_accuracy", "reward_margin", "chosen_reward", "rejected_reward"),
    *("log_prob_accuracy", "token_log_prob_accuracy", "chosen_log_prob", "rejected_log_prob"),
)


@dataclass(frozen=True)
class PairLogProbs:
    """The log-probability of each answer, summed over its tokens, and their number. Each is (pairs,)."""

    chosen: Tensor
    rejected: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    router: Tensor | float = 0.0
    """One number: the loss of a mixture of experts' router, which is added to each pair's."""


@dataclass(frozen=True)
class PairLosses:
    losses: Tensor
    """(pairs,), as is each score."""
    scores: Mapping[str, Tensor]
    """By the names in `SCORES`, in their order. They carry no gradient."""


def pair_entries(pipeline: Pipeline, stage: str) -> dict[str, OpenEntry]:
    entries = pipeline.entries[stage].items()
    return {name: entry for name, entry in entries if entry.producer.setup.traits.batch_kind == "preference"}


def has_pairs(pipeline: Pipeline) -> bool:
    return any(pair_entries(pipeline, stage) for stage in pipeline.entries)


def log_probs(model: Any, parts: WeightParts, batch: PairBatch) -> PairLogProbs:
    with one_tower_pass(model, parts):
        chosen, chosen_tokens, chosen_router = SampleLosses(model).apart(model, batch.chosen)
        rejected, rejected_tokens, rejected_router = SampleLosses(model).apart(model, batch.rejected)
    return PairLogProbs(-chosen, -rejected, chosen_tokens, rejected_tokens, (chosen_router + rejected_router) / 2)


def dpo_losses(policy: PairLogProbs, reference: Tensor, beta: float, sft_weight: float) -> PairLosses:
    """`reference` is (pairs, 2): the reference's log-probabilities of the chosen and the rejected answer."""
    chosen_reward = beta * (policy.chosen - reference[:, 0])
    rejected_reward = beta * (policy.rejected - reference[:, 1])
    margin = chosen_reward - rejected_reward
    chosen_per_token = policy.chosen / policy.chosen_tokens.clamp(min=1)
    rejected_per_token = policy.rejected / policy.rejected_tokens.clamp(min=1)
    scores = {
        "reward_accuracy": _wins(margin),
        "reward_margin": margin,
        "chosen_reward": chosen_reward,
        "rejected_reward": rejected_reward,
        "log_prob_accuracy": _wins(policy.chosen - policy.rejected),
        "token_log_prob_accuracy": _wins(chosen_per_token - rejected_per_token),
        "chosen_log_prob": policy.chosen,
        "rejected_log_prob": policy.rejected,
    }
    losses = -logsigmoid(margin) - sft_weight * chosen_per_token + policy.router
    return PairLosses(losses, {name: scores[name].detach() for name in SCORES})


def _wins(lead: Tensor) -> Tensor:
    """A tie counts half, so a model that still equals its reference scores 0.5."""
    return (torch.sign(lead) + 1) / 2

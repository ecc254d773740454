"""The DPO loss of a step, against TRL's DPOTrainer."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning import Callback, Trainer
from PIL import Image

from lit_mm.errors import ConfigError
from lit_mm.models.recipes import Tiny
from lit_mm.models.tuning import Tuning
from lit_mm.training.losses.dpo import PairLogProbs, dpo_losses
from lit_mm.training.module import VisionLanguageModule
from tests.families.zoo import built
from tests.families.zoo.released import llava
from tests.support import QUIET, batches, module, picture
from tests.training.pairs import pair_file, pair_records

ONLY_ADAPTERS = {"lora_rank": 2, "freeze": ["vision", "projector"]}
# Nothing follows an answer's end token. TRL would count it as part of the answer, and lit_mm would not.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def move_away(model):
    """From the reference, so that margins are not 0."""
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=generator)


class OneStep(VisionLanguageModule):
    def on_train_start(self):
        super().on_train_start()
        move_away(self.model)
        self.weights = copy.deepcopy(self.model.state_dict())

    def configure_gradient_clipping(self, *_, **__):
        named = self.model.named_parameters()
        self.gradients = {name: weight.grad.clone() for name, weight in named if weight.grad is not None}


def trl_step(folder, records, processor, start, ours):
    """TRL tokenises the pairs and prepares the images itself. Its supervised term is a batch's mean over tokens."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    tuning, reference = ours.tuning, {"ref_model": copy.deepcopy(start)}
    if tuning.lora_rank:
        layers = [name for name, layer in ours.model.named_modules() if hasattr(layer, "base_layer")]
        reference = {"peft_config": LoraConfig(r=2, lora_alpha=4, target_modules=layers)}
    terms = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, tuning.dpo_sft_weight]}
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = [
        {"images": [Image.open(record["image"])]}
        | {key: [{"role": role, "content": record[key]}] for key, role in roles.items()}
        for record in records
    ]
    config = DPOConfig(str(folder), beta=tuning.dpo_beta, **terms, **options)
    trainer = DPOTrainer(
        start, args=config, train_dataset=Dataset.from_list(pairs), processing_class=processor, **reference
    )
    start.load_state_dict(ours.weights)  # peft has changed it in place.
    groups = [[pair] for pair in pairs] if tuning.dpo_sft_weight else [pairs]
    loss = sum(trainer.compute_loss(trainer.model.train(), trainer.data_collator(group)) for group in groups) / len(
        groups
    )
    loss.backward()
    gradients = {name: weight.grad for name, weight in start.named_parameters() if weight.grad is not None}
    return loss.item(), gradients, {name: sum(each) / len(each) for name, each in trainer._metrics["train"].items()}


class Logged:
    """Stands where a logger would."""

    def log_metrics(self, values, step):
        self.values = values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "reference"),
    [(ONLY_ADAPTERS, "adapters_off"), ({}, "stored"), ({**ONLY_ADAPTERS, "dpo_sft_weight": 0.7}, "adapters_off")],
    ids=["adapters", "all weights", "supervised term"],
)
def test_an_accumulated_step_has_the_loss_gradients_and_scores_of_trl(tmp_path, monkeypatch, options, reference):
    processor, config = llava()
    processor.chat_template, start, logged = TEMPLATE, built(config), Logged()
    entry = {"path": str(pair_file(tmp_path, 6)), "task": "preference"}
    data = module(train={"p": entry}, processor=processor, model_config=config, batch_size=3)
    ours = OneStep(copy.deepcopy(start), Tuning(dpo_beta=0.3, **options))
    monkeypatch.setattr(OneStep, "loggers", [logged])
    Trainer(**QUIET, max_steps=1, accumulate_grad_batches=2).fit(ours, data)

    loss, gradients, scores = trl_step(tmp_path, pair_records(tmp_path, 6), processor, start, ours)
    assert ours.reference.kind == reference and abs(scores["rewards/margins"]) > 0.01
    assert ours.results["train/loss"] == pytest.approx(loss, rel=1e-5)
    assert set(ours.gradients) == set(gradients)
    flat, expected = (torch.cat([each[name].flatten() for name in gradients]) for each in (ours.gradients, gradients))
    assert (flat - expected).norm() < 1e-4 * expected.norm()
    names = {"reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}
    names |= {f"{side}_reward": f"rewards/{side}" for side in ("chosen", "rejected")}
    names |= {f"{side}_log_prob": f"logps/{side}" for side in ("chosen", "rejected")}
    for name, theirs in names.items():
        assert logged.values[f"train/p/{name}"] == pytest.approx(scores[theirs], rel=1e-4, abs=1e-4), name


@given(st.lists(st.integers(-300, -1), min_size=4, max_size=4), st.integers(1, 9), st.integers(1, 9))
def test_swapping_the_answers_turns_every_score_round(values, tokens, other_tokens):
    chosen, rejected, *reference = torch.tensor(values, dtype=torch.float64)[:, None]
    counts = torch.tensor([tokens]), torch.tensor([other_tokens])
    found = dpo_losses(PairLogProbs(chosen, rejected, *counts), torch.stack(reference, dim=1), 0.1, 0)
    swapped = dpo_losses(PairLogProbs(rejected, chosen, *counts[::-1]), torch.stack(reference[::-1], dim=1), 0.1, 0)
    for name in ("reward_accuracy", "log_prob_accuracy", "token_log_prob_accuracy"):
        assert found.scores[name] + swapped.scores[name] == 1
    assert math.exp(-found.losses) + math.exp(-swapped.losses) == pytest.approx(1)
    assert (found.scores["log_prob_accuracy"] == 1) == (values[0] > values[1])
    assert (found.scores["token_log_prob_accuracy"] == 1) == (values[0] * other_tokens > values[1] * tokens)


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    entry = {"path": str(pair_file(tmp_path_factory.mktemp("pairs"), 3)), "task": "preference"}
    return batches(module(train={"p": entry}, batch_size=3), 1)[0]


def test_both_answers_and_the_reference_share_one_pass_through_the_tower(batch):
    ours, tiles = VisionLanguageModule(Tiny().build(), Tuning(**ONLY_ADAPTERS)), []
    (patches,) = (layer for layer in ours.model.modules() if isinstance(layer, torch.nn.Conv2d))
    patches.register_forward_hook(lambda layer, inputs, output: tiles.append(len(output)))
    ours.pair_losses(batch).losses.sum().backward()
    assert tiles == [len(batch.chosen.images)]


def test_no_dropout_reaches_the_reference_and_the_model_keeps_its_own(batch):
    ours = VisionLanguageModule(Tiny().build(), Tuning(**ONLY_ADAPTERS, lora_dropout=0.5, dpo_beta=1))
    for layer in ours.model.modules():
        for name in {"dropout", "attention_dropout"} & set(vars(layer)):
            setattr(layer, name, 0.5)
    start = ours.eval().pair_losses(batch).scores["chosen_log_prob"]
    move_away(ours.model)
    first, second = (ours.train().pair_losses(batch).scores for _ in range(2))
    assert not torch.allclose(first["chosen_log_prob"], second["chosen_log_prob"])
    torch.testing.assert_close(first["chosen_log_prob"] - first["chosen_reward"], start)
    assert all(layer.training for layer in ours.model.modules())


@pytest.mark.parametrize(
    ("freeze", "new_tokens", "fix"),
    [(["vision"], False, r"projector.* Set model.freeze="), (["vision", "projector"], True, "added tokens")],
)
def test_adapters_off_is_no_reference_where_other_weights_train(freeze, new_tokens, fix):
    def with_reference(kind):
        model = Tiny().build()
        model.has_new_tokens = new_tokens
        return VisionLanguageModule(model, Tuning(lora_rank=2, freeze=freeze, dpo_reference=kind))

    assert with_reference("auto").reference.kind == "stored"
    with pytest.raises(ConfigError, match=fix):
        with_reference("adapters_off")


def test_a_weight_that_is_thawed_later_stops_the_run(batch):
    ours = VisionLanguageModule(Tiny().build(), Tuning(**ONLY_ADAPTERS))
    ours.model.lm_head.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"lm_head\.weight trains"):
        ours.pair_losses(batch)


def test_adapters_that_trained_before_dpo_are_part_of_its_reference(tmp_path):
    data = module(train={"p": {"path": str(pair_file(tmp_path, 2)), "task": "preference"}}, batch_size=2)

    def first_step(kind):
        ours = VisionLanguageModule(Tiny().build(), Tuning(**ONLY_ADAPTERS, dpo_reference=kind))
        move_away(ours.model)
        Trainer(**QUIET, max_steps=1).fit(ours, data)
        return ours.results["train/loss"]

    assert first_step("auto") == pytest.approx(math.log(2), abs=1e-5)
    with pytest.raises(ConfigError, match=r"have trained already.*dpo_reference=stored"):
        first_step("adapters_off")


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"version": 2, "kind": "stored"}, "Upgrade lit_mm"),
        ({"version": 1, "kind": "adapters_off"}, "was adapters_off"),
    ],
)
def test_a_checkpoint_with_a_newer_or_another_reference_is_refused(stored, cause):
    ours = VisionLanguageModule(Tiny().build(), Tuning(dpo_reference="stored"))
    with pytest.raises(ConfigError, match=cause):
        ours.on_load_checkpoint({"lit_mm_reference": stored})


def test_stored_values_need_a_run_with_an_end(tmp_path):
    data = module(train={"p": {"path": str(pair_file(tmp_path, 2)), "task": "preference"}}, batch_size=2)
    with pytest.raises(ConfigError, match="needs an end"):
        Trainer(**QUIET, max_epochs=-1).fit(VisionLanguageModule(Tiny().build()), data)


class Repaint(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, *_):
        picture(self.path, (48, 48), seed=99)


def test_an_image_that_changes_in_mid_run_is_not_given_the_old_values(tmp_path):
    data = module(train={"p": {"path": str(pair_file(tmp_path, 3)), "task": "preference"}}, batch_size=3)
    trainer = Trainer(**QUIET, max_steps=2, callbacks=[Repaint(tmp_path / "pairs/2.png")])
    with pytest.raises(ConfigError, match="p/2: no reference log-probabilities"):
        trainer.fit(VisionLanguageModule(Tiny().build()), data)


@pytest.mark.parametrize(
    "wrong", [{"dpo_beta": 0}, {"dpo_sft_weight": -1}, {"dpo_reference": "copy"}, {"dpo_reference": "adapters_off"}]
)
def test_wrong_settings_are_refused_by_name(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Tuning(**wrong)

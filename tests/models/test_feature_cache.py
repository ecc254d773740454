"""Cached features against the model without the cache. The tower's work is counted where its last layer runs."""

from contextlib import nullcontext

import pytest
import torch
import transformers

from lit_mm.batches.batch import Collator
from lit_mm.batches.probes import mixed_probes
from lit_mm.errors import ConfigError
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import Family
from lit_mm.families.registry import family_of
from lit_mm.models.feature_cache import FeatureCache
from lit_mm.models.towers import TOWERS
from lit_mm.models.tuning import Tuning
from lit_mm.models.weight_types import hold_weights
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import all_models, built


def llava_with(vision):
    processor, config = all_models()["llava"]()
    names = "image_size", "patch_size", "hidden_size", "num_attention_heads", "num_hidden_layers"
    config.vision_config = vision(**{name: getattr(config.vision_config, name) for name in names})
    return processor, config


MODELS = all_models() | {"dinov2": lambda: llava_with(transformers.Dinov2Config)}
SAME_TOWER = {"gemma4_small", "paligemma2", "smolvlm2", "internvl_qwen3", "llava_next_llama"}
"""They differ from another model of the zoo only in their language model."""
CACHED = sorted(set(MODELS) - SAME_TOWER - {"gemma4_unified"})


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_MM_CACHE", str(tmp_path))


class Trial:
    """A model whose projector and language model train, and samples of one, no and two images."""

    def __init__(self, name, **vision):
        processor, config = MODELS[name]()
        config.vision_config.update(vision)
        chat_format = ChatFormat(family_of(processor, config), None, "plain")
        self.parts, self.collator = chat_format.family.weight_parts, Collator.of(chat_format)
        self.samples = mixed_probes(chat_format)
        self.batch = self.collator([[sample] for sample in self.samples])
        self.model = Tuning(freeze=["vision"]).apply(built(config), self.parts)
        self.cache = FeatureCache(self.model, self.parts, gigabytes=1)
        self.runs = 0
        layers = [
            module
            for name, module in self.model.named_modules()
            if self.parts.of(name) == "vision" and name.endswith((".mlp", ".feed_forward"))
        ]
        layers[-1].register_forward_hook(self._count)
        self.frozen_weight = next(layers[0].parameters())

    def _count(self, *_):
        self.runs += 1

    def step(self, cached=True, batch=None, autocast=None):
        """The losses, the gradients, and how often the tower ran."""
        before, weights = self.runs, {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        with self.cache.in_use() if cached else nullcontext(), torch.autocast("cpu", autocast, autocast is not None):
            losses = SampleLosses(self.model)(self.model, self.batch if batch is None else batch)[0]
        gradients = torch.autograd.grad(losses.sum(), list(weights.values()), materialize_grads=True)
        return losses.detach(), dict(zip(weights, gradients, strict=True)), self.runs - before

    def logits(self):
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return self.model.eval().generate(**self.batch.generation_inputs(), **options, pad_token_id=0).logits


def assert_same_step(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours[0], theirs[0], rtol=tolerance, atol=0)
    assert any(gradient.any() for name, gradient in theirs[1].items() if "language" not in name and "head" not in name)
    largest = max(gradient.norm() for gradient in theirs[1].values())
    for name, expected in theirs[1].items():
        assert (ours[1][name] - expected).norm() <= 10 * tolerance * max(expected.norm(), 1e-3 * largest), name


@pytest.mark.slow
@pytest.mark.parametrize("name", CACHED)
def test_each_tile_runs_once_and_losses_gradients_and_answers_stay_while_the_projector_trains(name):
    trial = Trial(name)
    names = list(trial.model.state_dict())
    cold = trial.step()
    assert_same_step(cold, trial.step(cached=False))
    assert cold[2] == trial.cache.store.made >= len(trial.batch.tilings)
    with torch.no_grad():
        for weight_name, weight in trial.model.named_parameters():
            if trial.parts.of(weight_name) == "projector":
                weight.add_(0.1 * torch.randn_like(weight))
    # Other companions, and so other padding; in one row where the model packs.
    samples, packed = trial.samples[::-1][:2], trial.collator.family.packing_is_proven
    other = trial.collator([samples] if packed else [[sample] for sample in samples], packed=packed)
    warm, plain = trial.step(batch=other), trial.step(cached=False, batch=other)
    assert_same_step(warm, plain)
    assert warm[2] == 0 < plain[2]
    before = trial.runs
    with trial.cache.in_use():
        logits = trial.logits()
    assert trial.runs == before
    torch.testing.assert_close(logits, trial.logits(), rtol=1e-4, atol=1e-5)
    assert list(trial.model.state_dict()) == names


def test_every_tower_that_is_accepted_is_tested():
    tested = set()
    for name in CACHED:
        with torch.device("meta"):
            model = built(MODELS[name]()[1])
        tested |= {type(module).__name__ for module in model.modules()}
    assert set(TOWERS) - tested == {"timm's vit_pe"} and "TimmWrapperModel" in tested


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_under_autocast_on_16_bit_weights_the_projector_gets_its_gradients(name):
    trial = Trial(name)
    hold_weights(trial.model, torch.bfloat16)
    plain, cold, warm = (trial.step(cached, autocast=torch.bfloat16) for cached in (False, True, True))
    assert_same_step(cold, plain, tolerance=2e-3)
    assert_same_step(warm, cold, tolerance=0)
    assert warm[2] == 0


def test_a_clip_is_one_piece_and_the_same_patches_in_another_grid_are_another():
    trial = Trial("qwen2_5_vl")
    tower = trial.model.model.visual
    patches = torch.randn(32, tower.patch_embed.proj.weight[0].numel()).repeat(3, 1)
    grids = torch.tensor([[2, 4, 4], [1, 4, 8], [2, 4, 4]])
    with trial.cache.in_use():
        cached = tower(patches, grid_thw=grids).pooler_output
    assert trial.runs == 2
    torch.testing.assert_close(cached, tower(patches, grid_thw=grids).pooler_output)


def test_other_weights_types_settings_pixels_or_layers_are_never_served_old_features():
    trial = Trial("llava")
    tiles = trial.step()[2]

    def assert_runs_again(count, **options):
        cached = trial.step(**options)
        assert_same_step(cached, trial.step(cached=False, **options), 2e-3 if options else 1e-5)
        assert cached[2] == count and trial.step(**options)[2] == 0

    with torch.no_grad():
        trial.frozen_weight.mul_(2)
    assert_runs_again(tiles)
    trial.frozen_weight.data.mul_(2)
    trial.cache.forget_weights()
    assert_runs_again(tiles)
    assert_runs_again(tiles, autocast=torch.bfloat16)
    trial.batch.images[0, 0, 0, 0] += 1
    assert_runs_again(1)
    trial.model.config.vision_feature_layer = -1
    assert_runs_again(tiles)
    assert Trial("llava").step()[2] == 0
    assert Trial("llava", hidden_act="relu").step()[2] == tiles


def test_a_mask_is_part_of_the_key_and_an_input_that_cannot_be_cut_is_refused():
    trial = Trial("smolvlm")
    tower = trial.model.model.vision_model
    pixels = torch.randn(1, 3, 2 * tower.patch_size, 2 * tower.patch_size).repeat(2, 1, 1, 1)
    masks = torch.tensor([[[True, True], [True, True]], [[True, False], [True, False]]])
    with trial.cache.in_use():
        cached = tower(pixels, masks).last_hidden_state
        with pytest.raises(ConfigError, match="which image the tower's depth is for"):
            tower(pixels, depth=torch.ones(2))
    assert trial.runs == 2
    torch.testing.assert_close(cached, tower(pixels, masks).last_hidden_state)


@pytest.mark.parametrize(
    ("name", "setting"),
    [("llava", "attention_dropout"), ("internvl", "hidden_dropout_prob"), ("dinov2", "drop_path_rate")],
)
def test_dropout_in_the_tower_is_refused_in_training_and_harmless_in_evaluation(name, setting):
    trial = Trial(name, **{setting: 0.25})
    for attempt in (trial.cache.check_training, trial.step):
        with pytest.raises(ConfigError, match=r"has a dropout of 0.25, so its features differ"):
            attempt()
    trial.model.eval()
    assert_same_step(trial.step(), trial.step(cached=False))


def test_a_tower_that_is_thawed_later_is_refused():
    trial = Trial("llava")
    trial.step()
    trial.frozen_weight.requires_grad_(True)
    with pytest.raises(ConfigError, match="a tower that trains"):
        trial.step()


def test_models_without_a_known_tower_are_refused():
    processor, config = MODELS["gemma4_unified"]()
    with pytest.raises(ConfigError, match=r"vision tower.*Set model.feature_cache_gb=0"):
        FeatureCache(built(config), family_of(processor, config).weight_parts, 1)
    with pytest.raises(ConfigError, match="does not know this model's vision tower, ViTModel"):
        FeatureCache(built(llava_with(transformers.ViTConfig)[1]), Family.weight_parts, 1)

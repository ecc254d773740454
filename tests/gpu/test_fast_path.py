"""Flat rows and compiled blocks give what the model gives by itself."""

import random
from itertools import pairwise

import pytest
import torch
import transformers
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import cross_entropy

from lit_mm.batches.batch import Collator
from lit_mm.batches.flat_rows import bucket
from lit_mm.batches.probes import probe
from lit_mm.families.registry import family_of
from lit_mm.models.adapters import quantize
from lit_mm.models.fast_path import Compiler, FastPath, why_not_flat
from lit_mm.models.tuning import Tuning
from lit_mm.models.varlen import attention
from lit_mm.models.weight_types import hold_weights
from lit_mm.tools.verify.trial import Trial
from lit_mm.training.losses.sample_losses import SampleLosses
from tests.families.zoo import all_models, built
from tests.families.zoo.released import text_config
from tests.gpu.waits import ours, waits

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")]

MODELS = all_models()
NOT_FLAT = {name for name in MODELS if "gemma" in name} | {"glm4v", "lfm2_vl", "qwen3_5", "qwen3_5_moe"}


def computing(device):
    """The kernel has 16 bits only. Of those types, float16 leaves the least room for a fault to hide in rounding."""
    return torch.autocast(device, torch.float16, enabled=device == "cuda")


def assert_near(found, expected, device):
    assert (found - expected).norm() <= (2e-2 if device == "cuda" else 1e-4) * expected.norm()


def set_up(name, device, folder, **tuning):
    processor, config = MODELS[name]()
    family = family_of(processor, config)
    trial = Trial(folder, processor, config, {"video": "native" if family.video else "frames"}, Tuning())
    return Tuning(**tuning).apply(built(config), family.weight_parts).to(device), family, trial


def gradients(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return found


def each_alone(model, trial, samples, device):
    """The model's own forward pass, on one sample at a time and without any padding."""
    losses = []
    for sample in samples:
        batch = trial.alone(sample).to(device)
        with computing(device):
            logits = model(**batch.model_inputs(), use_cache=False).logits
        losses.append(cross_entropy(logits[0, :-1].float(), batch.labels[0, 1:], reduction="sum"))
        (losses[-1] / 64).backward()
    return torch.stack(losses).detach(), gradients(model)


def on_the_path(model, path, batch, device):
    with path.forward_pass(), computing(device):
        losses = SampleLosses(model)(model, batch.to(device))[0]
    with path.backward_pass():
        (losses.sum() / 64).backward()
    return losses.detach(), gradients(model)


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 5), (False, None)])
@pytest.mark.parametrize("seed", range(3))
def test_attention_by_boundaries_equals_attention_under_a_mask(device, causal, window, seed):
    rng, layer = random.Random(seed), torch.nn.Module()
    torch.manual_seed(seed)
    lengths, layer.is_causal = [rng.choice([0, 1, 4, 5, 6, 40, 150]) for _ in range(8)], causal
    sample = torch.arange(8).repeat_interleave(torch.tensor(lengths)).to(device)
    parts = [torch.randn(1, heads, len(sample), 16, device=device, requires_grad=True) for heads in (4, 2, 2)]
    behind = torch.arange(len(sample), device=device)[:, None] - torch.arange(len(sample), device=device)
    seen = (sample[:, None] == sample) & ((behind >= 0) | (not causal)) & (behind < (window or 1000))
    query, key, value = parts[0], *(part[:, [0, 0, 1, 1]] for part in parts[1:])
    expected = ((0.3 * query @ key.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ value).transpose(1, 2)
    ends = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    with computing(device):
        found, _ = attention(
            layer, *parts, None, cu_seq_lens_q=ends, max_length_q=150, scaling=0.3, sliding_window=window
        )
    weights = torch.randn_like(expected)
    assert_near(found, expected, device)
    for pair in zip(*(torch.autograd.grad((one * weights).sum(), parts) for one in (found, expected)), strict=True):
        assert_near(*pair, device)


@pytest.mark.parametrize("name", MODELS)
def test_flat_rows_give_the_losses_and_gradients_of_each_sample_alone(device, name, tmp_path):
    model, family, trial = set_up(name, device, tmp_path)
    assert (why_not_flat(model, family) is not None) == (name in NOT_FLAT)
    if name in NOT_FLAT:
        return
    samples, collate = list(trial.samples.values()), Collator.of(trial.chat_format, multiple=8)
    expected = each_alone(model, trial, samples, device)
    padded, packed = trial.batch(samples), collate([samples[:2], samples[2:]], packed=True)
    for batch, fixed_shapes in ((padded, None), (padded, 4096), (packed, None)):
        found = on_the_path(model, FastPath(model, family, varlen=True, graphs_up_to=fixed_shapes), batch, device)
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, device)


def test_a_stand_in_image_and_edited_labels_hold_in_a_flat_row(device, tmp_path):
    model, family, trial = set_up("qwen3_vl", device, tmp_path)
    text = next(sample for sample in trial.samples.values() if not sample.tiles)
    batch = trial.producer.collate([[text], [text]], (), ranks=2)
    batch.labels[1, 2:5] = batch.input_ids[1, 2:5]
    plain, flat = (on_the_path(model, FastPath(model, family, varlen=on), batch, device) for on in (False, True))
    assert batch.images is not None and plain[0][1] > plain[0][0]
    for pair in zip(flat, plain, strict=True):
        assert_near(*pair, device)


@pytest.mark.parametrize(("language", "passes_its_window"), [("mistral", True), ("phimoe", False)])
def test_a_sliding_window_holds_in_a_flat_row_or_the_model_is_refused(device, language, passes_its_window, tmp_path):
    processor, config = MODELS["llava"]()
    shape = text_config(processor.tokenizer, sliding_window=6, num_local_experts=2)
    config.text_config = transformers.AutoConfig.for_model(language, **shape)
    model, trial = built(config).to(device), Trial(tmp_path, processor, config, {}, Tuning())
    samples, path = list(trial.samples.values()), FastPath(model, trial.family, varlen=True)
    if not passes_its_window:
        with pytest.raises(NotImplementedError, match="only in its mask"):
            on_the_path(model, path, trial.batch(samples), device)
        return
    found = on_the_path(model, path, trial.batch(samples), device)
    for pair in zip(found, each_alone(model, trial, samples, device), strict=True):
        assert_near(*pair, device)


def test_lengths_fall_into_a_few_buckets_that_add_little():
    lengths = range(1, 8193)
    assert all(length <= bucket(length) < max(1.25 * length, length + 512) for length in lengths)
    assert len(set(map(bucket, lengths))) == 12


class Counting(Compiler):
    """Counts the graphs that it gets. A graph break would fail, so each is a whole block."""

    def __init__(self):
        super().__init__()
        torch.compiler.reset()
        self.graphs = 0

    def backend(self, graph, inputs):
        self.graphs += 1
        return graph.forward


@pytest.mark.parametrize(("name", "graphs"), [("smolvlm", 3), ("gemma3", 4)])
def test_each_kind_of_block_compiles_whole(name, graphs, tmp_path):
    """The tower's block, the language model's kinds of block, and the loss. LLaVA and Qwen have tests below."""
    model, family, trial = set_up(name, "cpu", tmp_path)
    compiler, samples = Counting(), list(trial.samples.values())
    path = FastPath(model, family, varlen=True, compiler=compiler)
    found = on_the_path(model, path, trial.batch(samples), "cpu")
    assert (compiler.failed, compiler.graphs) == (set(), graphs)
    for pair in zip(found, each_alone(model, trial, samples, "cpu"), strict=True):
        assert_near(*pair, "cpu")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_steps_of_many_lengths_compile_three_times(device, checkpointing, tmp_path):
    tuning = {"lora_rank": 2, "freeze": ["vision"], "gradient_checkpointing": checkpointing}
    model, family, trial = set_up("qwen3_vl", device, tmp_path, **tuning)
    rng, compiler, names = random.Random(0), Counting(), list(model.state_dict())
    path = FastPath(model, family, varlen=True, compiler=compiler)
    sizes = [[(rng.randint(30, 300), rng.randint(30, 300)) for _ in range(number % 3)] for number in range(12)]
    samples = [probe(trial.chat_format, own, 4) for own in sizes]
    drawn = (trial.batch(rng.sample(samples, rng.randint(1, 4))) for _ in range(200))
    batches = list({sum(batch.spans): batch for batch in drawn}.values())[:51]
    for batch in batches:
        on_the_path(model, path, batch, device)
    assert len({sum(batch.spans) for batch in batches}) > 50
    assert (compiler.failed, compiler.graphs) == (set(), 3)
    assert list(model.state_dict()) == names


def test_compiled_4_bit_blocks_keep_only_their_inputs_under_gradient_checkpointing(device, tmp_path):
    tuning = {"lora_rank": 2, "freeze": ["vision", "projector"], "gradient_checkpointing": True}
    model, family, trial = set_up("llava", device, tmp_path, **tuning)
    quantize(hold_weights(model, torch.bfloat16), torch.bfloat16, torch.device(device))
    batch, compiler, kept = trial.batch(trial.samples.values()).to(device), Compiler(), set()
    compiler.backend = "aot_eager_decomp_partition"  # Inductor's choice of what to keep, without its kernels.
    states = (1, sum(batch.spans), model.config.text_config.hidden_size)

    def note(tensor):
        kept.update([tensor.data_ptr()] * (tensor.shape == states))
        return tensor

    def states_kept(path):
        kept.clear()
        with path.forward_pass(), torch.autocast(device, torch.bfloat16), saved_tensors_hooks(note, lambda same: same):
            SampleLosses(model)(model, batch)
        return len(kept)

    torch.compiler.reset()
    compiled, uncompiled = (
        FastPath(model, family, varlen=True, compiler=own, in_tower=False) for own in (compiler, None)
    )
    assert 0 < states_kept(compiled) <= states_kept(uncompiled) and not compiler.failed


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_waits_of_a_qwen_step_do_not_grow_with_its_images(device, name, tmp_path):
    """With a frozen projector there are none. For one that trains, torch's backward pass waits once."""
    model, family, trial = set_up(name, device, tmp_path, freeze=["vision", "projector"])
    path, counts = FastPath(model, family, varlen=True), []
    for images in (1, 1, 6):  # The first step sets things up.
        batch = trial.batch([probe(trial.chat_format, [(90 + 30 * n, 120)], 4) for n in range(images)]).to(device)
        with waits(device) as found, path.forward_pass():
            with computing(device):
                losses = SampleLosses(model)(model, batch)[0]
            losses.sum().backward()
        counts.append([place for place in found if "models/varlen.py" not in place])  # The CPU's loop reads.
    assert counts[1] == counts[2] and ours(counts[2]) == []
    assert len(counts[2]) <= (0 if device == "cuda" else 1)  # On the CPU, reading the host's grids looks like a wait.


def test_qwen3_5_packs_where_its_kernels_keep_samples_apart(tmp_path, monkeypatch):
    """The kernels need a GPU and a compiler. In their place transformers' own reference runs, sample by sample."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling
    from transformers.utils import import_utils

    rule, convolution = modeling.torch_chunk_gated_delta_rule, modeling.causal_conv1d_fn

    def rule_by_sample(*tensors, g, beta, cu_seqlens, use_qk_l2norm_in_kernel, **_):
        ends = [0, g.shape[1]] if cu_seqlens is None else cu_seqlens.unique().tolist()
        parts = ([part[:, start:end] for part in (*tensors, g, beta)] for start, end in pairwise(ends))
        return torch.cat([rule(*own, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)[0] for own in parts], 1), None

    def convolution_by_sample(states, *weights, activation, seq_idx=None, **_):
        lengths = [states.shape[2]] if seq_idx is None else seq_idx.unique(return_counts=True)[1].tolist()
        return torch.cat([convolution(own, *weights, activation=activation) for own in states.split(lengths, 2)], 2)

    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", rule_by_sample)
    monkeypatch.setattr(modeling, "causal_conv1d_fn", convolution_by_sample)
    for kernel in ("flash_linear_attention", "causal_conv1d"):
        monkeypatch.setattr(import_utils, f"is_{kernel}_available", lambda: True)
    model, family, trial = set_up("qwen3_5", "cpu", tmp_path)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # As built, the recurrent state fades within a token, and so would a leak.
            torch.nn.init.constant_(weight, -4.0)
    samples = list(trial.samples.values())
    expected = each_alone(model, trial, samples, "cpu")
    packed = Collator.of(trial.chat_format, multiple=8)([samples[:2], samples[2:]], packed=True)
    assert family.packing_is_proven and why_not_flat(model, family) is None
    for batch, flat in ((packed, False), (packed, True), (trial.batch(samples), True)):
        # The flat tower has its own test. Here its rounding would be far above that of the language model's packing.
        found = on_the_path(model, FastPath(model, family, varlen=flat, in_tower=False), batch, "cpu")
        for pair in zip(found, expected, strict=True):
            assert_near(*pair, "cpu")
    for name, kernel, blind in (
        ("torch_chunk_gated_delta_rule", rule_by_sample, {"cu_seqlens": None}),
        ("causal_conv1d_fn", convolution_by_sample, {"seq_idx": None}),
    ):
        with monkeypatch.context() as leaking:
            leaking.setattr(
                modeling, name, lambda *given, own=kernel, fixed=blind, **named: own(*given, **named | fixed)
            )
            _, leaked = on_the_path(model, FastPath(model, family, varlen=False, in_tower=False), packed, "cpu")
        assert (leaked - expected[1]).norm() > 1e-2 * expected[1].norm(), name


def test_adapters_get_their_inputs_without_a_cast_to_float32(device, tmp_path):
    model, family, trial = set_up("llava", device, tmp_path, lora_rank=2, freeze=["vision", "projector"])
    hold_weights(model, torch.bfloat16)
    batch, seen = trial.batch(trial.samples.values()).to(device), []
    adapter = model.get_decoder().layers[0].mlp.down_proj.lora_A["default"]
    adapter.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].dtype))
    with torch.autocast(device, torch.bfloat16):
        with FastPath(model, family).forward_pass():
            uncast = SampleLosses(model)(model, batch)[0]
        assert torch.equal(uncast, SampleLosses(model)(model, batch)[0])
    assert seen == [torch.bfloat16, torch.float32]

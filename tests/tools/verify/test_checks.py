"""Each check fails on a fault that is planted for it, in a model that passes without."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from lit_mm.families.family import InputLayout
from lit_mm.families.llava import Llava
from lit_mm.families.registry import family_of
from lit_mm.families.small_copy import random_model, shrunken
from lit_mm.models.tuning import Tuning
from lit_mm.text.codecs import Plain
from lit_mm.text.masking import ImageText
from lit_mm.tools.verify.verify import verify
from tests.families.zoo.released import llava, qwen2_vl, smolvlm

pytestmark = pytest.mark.slow


def failures(report):
    return {name: result.detail for name, result in report.results.items() if result.status == "failed"}


def with_family(kind, make=llava, **options):
    processor, config = make()
    return failures(verify(kind(processor, config), config, **options))


def with_inputs(change, make=llava, **options):
    """`change` is given the rows and the right inputs, and returns those that it spoils."""
    processor, config = make()
    family = family_of(processor, config)

    @dataclass(frozen=True)
    class Spoilt(type(family.layout)):
        def inputs(self, rows, dtype, flash_attention=False):
            right = super().inputs(rows, dtype, flash_attention)
            return right | (change(rows, right) or {})

    family.layout = Spoilt(**vars(family.layout))
    return verify(family, config, **options)


def with_model(change, **options):
    processor, config = llava()
    model = random_model(shrunken(config))
    change(model)
    return failures(verify(processor, model, **options))


def test_a_newline_that_the_processor_does_not_write_fails_the_ids():
    class Spaced(Llava):
        def image_text(self, tiling):
            return ImageText("\n<image>", super().image_text(tiling).repeats)

    found = with_family(Spaced)
    assert set(found) == {"ids"} and r"'\n<image><image>' for '<image><image><image>'" in found["ids"]


def test_wrong_time_stamps_fail_the_ids_of_a_video():
    processor, config = smolvlm()
    family = family_of(processor, config)
    right = family.video.text
    family.video.text = lambda tiling, timing: right(tiling, replace(timing, indexes=timing.indexes[::-1]))
    assert failures(verify(family, config, video="native"))["ids"].startswith("a video: ")


def test_a_loss_on_the_question_fails_the_labels():
    def on_all_words(rows, right):
        if rows.labels is not None:
            return {"labels": rows.labels.index_copy(1, torch.tensor([1]), rows.input_ids[:, 1:2])}

    assert "the loss is on" in failures(with_inputs(on_all_words))["labels"]


def test_a_model_that_does_not_shift_its_labels_fails_the_labels():
    def unshifted(logits, labels, **others):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    found = with_model(lambda model: setattr(model, "loss_function", unshifted))
    assert set(found) == {"labels"} and "the model's own loss" in found["labels"]


def test_the_mean_of_another_model_fails_the_pixels():
    class ImageNet(Llava):
        def __init__(self, processor, config):
            super().__init__(processor, config)
            self.layout = InputLayout((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    assert set(with_family(ImageNet)) == {"pixels"}


def test_a_transposed_grid_fails_the_other_inputs():
    def transposed(rows, right):
        return rows.images is not None and {"image_grid_thw": right["image_grid_thw"][:, [0, 2, 1]]}

    assert "image_grid_thw" in failures(with_inputs(transposed, qwen2_vl, codec=None))["inputs"]


def test_a_mirrored_input_fails_the_box():
    report = with_inputs(
        lambda rows, right: rows.images is not None and {"pixel_values": right["pixel_values"].flip(-2)}
    )
    assert "the model sees the box at" in failures(report)["box"]


def test_a_codec_that_writes_in_another_frame_fails_the_box():
    class Halved(Plain):
        def write(self, groups, size):
            return super().write(groups, (size[0], 2 * size[1]))

    assert set(with_family(Llava, codec=Halved())) == {"box"}


def test_attention_that_looks_ahead_fails_the_causal_check():
    def open_mask(rows, right):
        if rows.labels is not None and rows.packed_positions is None:
            return {"attention_mask": rows.attention_mask.bool()[:, None, None].expand(-1, 1, rows.labels.shape[1], -1)}

    found = failures(with_inputs(open_mask))
    assert "causal" in found and "batched" not in found


def test_images_in_the_wrong_rows_fail_the_batched_check():
    def reversed_images(rows, right):
        return len(rows.input_ids) > 1 and {"pixel_values": right["pixel_values"].flip(0)}

    assert "the other rows" in failures(with_inputs(reversed_images))["batched"]


@pytest.mark.parametrize("packing", [False, True])
def test_packed_samples_that_see_each_other_are_a_fault_only_with_packing(packing):
    report = with_inputs(lambda rows, right: {"attention_mask": rows.attention_mask}, packing=packing)
    assert set(failures(report)) == {"packed", *["fast"] * packing}
    assert [fault.check for fault in report.faults] == ["packed", "fast"] * packing


def test_plain_positions_on_three_axes_fail_packed_and_flat_rows():
    def plain(rows, right):
        return rows.packed_positions is not None and {"position_ids": rows.packed_positions.expand(4, -1, -1)}

    assert set(failures(with_inputs(plain, qwen2_vl, codec=None))) == {"packed", "fast"}


def test_a_stand_in_that_crashes_the_model_is_that_checks_failure_in_one_line():
    class TooSmall(Llava):
        def stand_in(self):
            return super().stand_in()[0], [np.zeros((1, 1, 3), np.uint8)]

    found = with_family(TooSmall)
    assert set(found) == {"stand_in", "gradients"} and found["stand_in"].startswith("ValueError: ")
    assert "\n" not in found["stand_in"]


def test_a_stand_in_that_the_text_sees_fails_its_check():
    def leak(model):
        def add_the_image(module, args, kwargs, output):
            if kwargs.get("pixel_values") is not None and (kwargs["pixel_values"] > 1.9).all():
                output.last_hidden_state = output.last_hidden_state + 0.01 * kwargs["pixel_values"].mean()

        model.model.register_forward_hook(add_the_image, with_kwargs=True)

    found = with_model(leak)
    assert set(found) == {"stand_in"} and "the stand-in image changes the output" in found["stand_in"]


def test_padding_that_generation_sees_fails_its_check():
    report = with_inputs(lambda rows, _: rows.labels is None and {"attention_mask": torch.ones_like(rows.input_ids)})
    assert set(failures(report)) == {"generation"}


def test_generation_that_differs_from_training_fails_its_check():
    def darker(rows, right):
        return rows.labels is None and rows.images is not None and {"pixel_values": right["pixel_values"] - 1}

    assert "differs from that in training" in failures(with_inputs(darker))["generation"]


def test_a_model_whose_samples_meet_outside_attention_fails_the_fast_check():
    def mix(model):
        model.get_decoder().norm.register_forward_hook(lambda _, __, states: states + 0.1 * states.cumsum(dim=1))

    found = with_model(mix)
    assert set(found) == {"fast", "packed", "generation"} and "the fast path changes it" in found["fast"]


def test_a_tower_that_is_cut_off_fails_the_gradients_unless_it_is_frozen():
    def cut(model):
        model.model.multi_modal_projector.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())

    assert with_model(cut) == {"gradients": "no weight of the vision part gets a gradient"}
    assert with_model(cut, tuning=Tuning(freeze=["vision"], lora_rank=2)) == {}


@pytest.mark.parametrize(
    "uses_it",
    [lambda pixels: len(pixels) > 1, lambda pixels: pixels.std() > 0.2],
    ids=["several images", "no stand-in"],
)
def test_a_weight_that_only_some_batches_use_fails_the_gradients(uses_it):
    def add(model):
        model.model.sometimes = torch.nn.Parameter(torch.zeros(()))

        def use(module, args, kwargs, output):
            if kwargs.get("pixel_values") is not None and uses_it(kwargs["pixel_values"]):
                output.last_hidden_state = output.last_hidden_state + module.sometimes

        model.model.register_forward_hook(use, with_kwargs=True)

    found = with_model(add)
    assert set(found) == {"gradients"} and "model.sometimes" in found["gradients"]

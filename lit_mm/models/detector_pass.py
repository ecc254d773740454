"""A batch of boxes through a detector: the model's own loss, which here spares what is no background, and its boxes."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert, box_iou

from lit_mm.batches.boxes import BoxBatch, unpadded
from lit_mm.errors import ConfigError
from lit_mm.models.detector import Detector, classes_of, numbers_in
from lit_mm.results import Prediction

_LEAST_CONFIDENCE = 0.01
_OVERLAP = 0.5
_NO = -12.0
"""A logit that costs nothing as a negative."""
_OUTPUTS = {
    "logits": "pred_boxes",
    "outputs_class": "outputs_coord",
    "enc_topk_logits": "enc_topk_bboxes",
    "encoder_logits": "encoder_pred_boxes",
    "enc_outputs_class": "enc_outputs_coord",
}
"""The parameters of transformers' detection losses that hold logits, each with that of their boxes."""


@dataclass(frozen=True)
class Truth:
    """Of one image. Boxes are corners, in fractions of the image without its padding."""

    boxes: Tensor
    labels: Tensor
    """The model's own class numbers."""
    ignored: Tensor
    checked: Tensor
    """bool (classes,)."""

    def excused(self, predicted: Tensor) -> Tensor:
        """bool (queries, classes): the guesses that may be right though no box backs them.

        Those are guesses of a class that the image was not checked for, and any that lies mostly in an ignored region.
        A query that is on a true box, or the nearest to one, has no excuse.
        """
        overlaps = box_iou(predicted, self.boxes).nan_to_num()
        is_claimed = (overlaps >= _OVERLAP).any(dim=1).index_fill(0, overlaps.argmax(dim=0), True)
        start = torch.maximum(predicted[:, None, :2], self.ignored[:, :2])
        shared = (torch.minimum(predicted[:, None, 2:], self.ignored[:, 2:]) - start).clamp(min=0).prod(dim=2)
        is_inside = (shared > _OVERLAP * box_area(predicted)[:, None]).any(dim=1)
        return (is_inside[:, None] | ~self.checked) & ~is_claimed[:, None]


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # Training may use what a validation has cached.
def _prompt(tokenizer: Any, classes: tuple[str, ...], most: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Grounding DINO's prompt, `[CLS] a . b . [SEP]`, and (classes, positions): 1 at each class's own tokens."""
    ids, places = [tokenizer.cls_token_id], torch.zeros(len(classes), most)
    for row, name in zip(places, classes, strict=True):
        words = re.sub(r"[.?_\[\]]", " ", name.lower()).strip() or tokenizer.unk_token
        own = tokenizer.encode(f"{words}.", add_special_tokens=False)
        row[len(ids) : len(ids) + len(own) - 1] = 1
        ids += own
    if len(ids) >= most:
        raise ConfigError(f"the categories' names take {len(ids)} tokens, and the model {most}. Set `categories`.")
    return torch.tensor([*ids, tokenizer.sep_token_id], device=device), places.to(device)


class DetectorPass:
    """The `rows` of a batch on their way through the model."""

    def __init__(self, recipe: Detector, model: Any, batch: BoxBatch, rows: slice = slice(None)) -> None:
        self._recipe, self._model, self._batch, self._rows = recipe, model, batch, rows
        self.classes = batch.classes if recipe.reads_names and batch.classes else classes_of(model)
        self._device = batch.pixels.device

    def outputs(self, *, with_loss: bool = True) -> Any:
        model, inputs = self._model, self._images()
        if self._recipe.reads_names:
            ids = self._text[0].expand(len(inputs["pixel_values"]), -1)
            inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if not with_loss:
            return model(**inputs)
        numbers = torch.tensor(numbers_in(self.classes, self._batch.classes), dtype=torch.int64, device=self._device)
        truths = [self._truth(numbers, row) for row in range(len(self._batch.sizes))[self._rows]]
        labels = [{"class_labels": own.labels, "boxes": box_convert(own.boxes, "xyxy", "cxcywh")} for own in truths]
        own_loss = model.loss_function
        model.loss_function = partial(self._sparing_loss, own_loss, truths)
        try:
            return model(**inputs, labels=labels)
        finally:
            model.loss_function = own_loss

    def _images(self) -> dict[str, Tensor]:
        """Normalised as the model's processor would, with padding only where the rows differ in size."""
        batch, processor = self._batch, self._recipe.image_processor
        width, height = map(max, zip(*batch.sizes[self._rows], strict=True))
        images = batch.pixels[self._rows, :, :height, :width] / 255
        mask = unpadded(images, batch.sizes[self._rows])
        if processor.do_normalize:
            mean, std = (images.new_tensor(part)[:, None, None] for part in (processor.image_mean, processor.image_std))
            images = (images - mean) / std * mask[:, None]
        takes_mask = "pixel_mask" in inspect.signature(self._model.forward).parameters
        return {"pixel_values": images, **({"pixel_mask": mask.long()} if takes_mask else {})}

    @property
    def _text(self) -> tuple[Tensor, Tensor]:
        tokenizer, most = self._recipe.processor.tokenizer, self._model.config.max_text_len
        return _prompt(tokenizer, tuple(self.classes), most, self._device)

    def _truth(self, numbers: Tensor, row: int) -> Truth:
        """`numbers` has the model's own number for each of the batch's classes."""
        batch = self._batch
        labels, sides = numbers[batch.labels[row]], self._sides(row)
        kept = ~batch.crowd[row] & (labels >= 0)
        checked = torch.isin(torch.arange(len(self.classes), device=self._device), numbers[batch.checked[row]])
        return Truth(batch.boxes[row][kept] / sides, labels[kept], batch.ignored[row] / sides, checked)

    def _sides(self, row: int) -> Tensor:
        return torch.tensor(self._batch.sizes[row] * 2, device=self._device)

    def _sparing_loss(self, own_loss: Callable[..., Any], truths: Sequence[Truth], *given: Any, **named: Any) -> Any:
        call = inspect.signature(own_loss).bind(*given, **named)
        values = call.arguments
        # RT-DETR and its kin put the batch before the layers, and noised true boxes before the queries.
        is_batch_first = "denoising_meta_values" in call.signature.parameters
        noised = (values.get("denoising_meta_values") or {}).get("dn_num_split", [0])[0]
        for of_logits, of_boxes in _OUTPUTS.items():
            if (logits := values.get(of_logits)) is None:
                continue
            boxes = box_convert(values[of_boxes].detach().float(), "cxcywh", "xyxy")
            axis, first = int(boxes.ndim == 4 and not is_batch_first), 0 if of_logits.startswith("enc") else noised
            excused = torch.zeros(*boxes.shape[:-1], len(self.classes), dtype=torch.bool, device=self._device)
            for truth, own_boxes, own in zip(truths, boxes.unbind(axis), excused.unbind(axis), strict=True):
                for layer in range(len(own)) if boxes.ndim == 4 else [...]:
                    own[layer][first:] = truth.excused(own_boxes[layer][first:])
            values[of_logits] = self._as_background(logits, excused)
        return own_loss(*call.args, **call.kwargs)

    def _as_background(self, logits: Tensor, excused: Tensor) -> Tensor:
        """The logits, changed so that the `excused` guesses neither cost anything nor learn anything."""
        if self._recipe.reads_names:
            return logits.masked_fill((excused.float() @ self._text[1] > 0) | excused.all(-1, keepdim=True), _NO)
        classes, background = logits[..., : len(self.classes)], logits[..., len(self.classes) :]
        if not self._has_softmax:
            return torch.cat([classes.masked_fill(excused, _NO), background], dim=-1)
        background = torch.cat([classes.masked_fill(~excused, -torch.inf), background], dim=-1).logsumexp(-1, True)
        return torch.cat([classes.where(~excused, background.detach() + _NO), background], dim=-1)

    @property
    def _has_softmax(self) -> bool:
        """Whether its classes compete with each other and with the background. Else each has a sigmoid."""
        from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss
        from transformers.loss.loss_utils import LOSS_MAPPING

        return LOSS_MAPPING[self._model.loss_type] is ForObjectDetectionLoss

    def found(self, outputs: Any, asked: Collection[int]) -> tuple[Tensor, Tensor, Tensor]:
        """The first row's boxes, labels and confidences: the best guesses of `asked` classes, as many as queries."""
        row, logits = self._rows.start or 0, outputs.logits[0].float()
        if self._recipe.reads_names:
            scores = logits.sigmoid() @ self._text[1].T / self._text[1].sum(dim=1).clamp(min=1)
        elif self._has_softmax:
            scores = logits.softmax(dim=1)[:, :-1]  # Only a query's likeliest class would lose the rare ones.
        else:
            scores = logits.sigmoid()[:, : len(self.classes)]
        scores = scores * scores.new_tensor([number in asked for number in range(len(self.classes))])
        confidences, places = scores.flatten().topk(len(scores))
        places = places[kept := confidences >= _LEAST_CONFIDENCE]
        boxes = box_convert(outputs.pred_boxes[0].float()[places // len(self.classes)], "cxcywh", "xyxy").clamp(0, 1)
        return boxes * self._sides(row), places % len(self.classes), confidences[kept]


def detections(recipe: Detector, model: Any, batch: BoxBatch, with_loss: bool) -> list[tuple[Prediction, float]]:
    """Each image's boxes and loss. It goes through the model alone, as padding would change them."""
    if not batch.targets:
        return []
    passes = [DetectorPass(recipe, model, batch, slice(row, row + 1)) for row in range(len(batch.targets))]
    outputs = [own.outputs(with_loss=with_loss) for own in passes]
    classes = passes[0].classes
    names = batch.targets[0].categories or classes
    asked = dict(zip(numbers_in(classes, names), names, strict=True))
    boxes, labels, scores = zip(*map(partial(DetectorPass.found, asked=asked), passes, outputs), strict=True)
    losses = [float(own.loss) if with_loss else 0.0 for own in outputs]
    return list(zip(batch.predictions(boxes, labels, scores, asked), losses, strict=True))

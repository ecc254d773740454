"""A confidence for each box and each field of an answer, from the probabilities of its tokens."""

import json
import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_mm.families.chat_format import ChatFormat
from lit_mm.models.generation import generated, generating_module
from lit_mm.results import Target
from lit_mm.samples import Object

Guard = Callable[[Tensor, Tensor], Tensor]
"""A logits processor that rules some tokens out."""
_PART_OF_A_NUMBER = re.compile(r"[\d.]{2,}")
_JSON_TOKEN = re.compile(
    r'(?P<text>"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|(?P<stray>\\))*+")(?P<colon>\s*:)?'
    r"|(?:-?\d[\d.eE+-]*|true|false|null)(?=\s*[,\]}])"
    r'|[{}\[\],]|"[^"]*$'
)


def _first(holds: Callable[[int], bool], start: int, last: int) -> int:
    """The least count from `start` on that `holds`, else `last`. The search widens from `start`, as it is near."""
    reach = 4
    while start + reach < last and not holds(start + reach):
        start, reach = start + reach + 1, 2 * reach
    return start + bisect_left(range(start, min(start + reach, last)), True, key=holds)


def box_tokens(chat_format: ChatFormat, ids: list[int], target: Target) -> Iterator[slice]:
    """Where each box of `chat_format.read` is in `ids`: from the end of the box before it to its own.

    A box ends with the first token after which it can be read in full, with its label. That asks nothing of a codec
    but its parser.
    """
    text_of = chat_format.family.text_of
    answer = chat_format.read(ids, target)

    def has_thought(count: int) -> bool:
        return "</think>" in text_of(ids[:count])

    def has_box(number: int, box: Object, count: int) -> bool:
        return chat_format.read(ids[:count], target).objects[number : number + 1] == (box,)

    start = _first(has_thought, 0, len(ids)) if has_thought(len(ids)) and "</think>" not in answer.text else 0
    for number, box in enumerate(answer.objects):
        end = _first(partial(has_box, number, box), min(start + 1, len(ids)), len(ids))
        # 0.500 can be read in full after its 5.
        while end < len(ids) and _PART_OF_A_NUMBER.fullmatch(text_of([ids[end - 1]])[-1:] + text_of([ids[end]])):
            end += 1
        yield slice(min(start, end - 1), end)
        start = end


def confidences(
    chat_format: ChatFormat, ids: list[int], log_probs: Sequence[float], target: Target
) -> tuple[float, ...]:
    """For each box, the probability of its least likely token. benchmarks/confidences.py compares other rules."""
    return tuple(math.exp(min(log_probs[place])) for place in box_tokens(chat_format, ids, target))


def extracted(
    text_of: Callable[[Sequence[int]], str], ids: list[int], log_probs: Sequence[float]
) -> Iterator[tuple[str, str, float]]:
    """The name, value and confidence of each field. The confidence is the probability of its least likely token."""

    def reaches(length: int, count: int) -> bool:
        return len(text_of(ids[:count])) >= length

    last = 0
    for name, value, (start, end) in _values_in(text_of(ids)):
        first = _first(partial(reaches, start + 1), last, len(ids))
        last = _first(partial(reaches, end), first, len(ids))
        yield name, value, math.exp(min(log_probs[first - 1 : last]))


def _values_in(text: str) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """Each value of the answer's JSON, as it is written, with its name and its span. The JSON may break off."""
    start = re.compile(r"(\[\s*)?\{").search(text, text.rfind("</think>") + 1)
    path: list[str | int] = []
    for found in _JSON_TOKEN.finditer(text, start.start() if start else len(text)):
        token = found[0]
        if found["text"]:
            token = found["text"][1:-1] if found["stray"] else json.loads(found["text"], strict=False)
        if found["colon"]:
            path[-1] = token
        elif found[0] in ("{", "["):
            path.append("" if token == "{" else 1)
        elif found[0] in ("}", "]"):
            path.pop()
            if not path:
                return
        elif found[0] == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif path[-1] and (found["text"] or token[0] != '"'):  # Else it has no name, or was cut off.
            yield ".".join(map(str, path)), "" if found[0] == "null" else token, found.span()


class _Recorder:
    """A logits processor that changes nothing. At each step it learns which token the step before has chosen.

    Beam search reorders a sample's rows between steps, so each row notes its parent: the row that it continues.
    """

    def __init__(self, beams: int) -> None:
        self._beams = beams
        self._logits = self._ids = self._log_probs = torch.empty(0)
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []
        """Parent, token and log-probability, each (samples, beams)."""

    @property
    def saw_logits(self) -> bool:
        return self._logits.numel() > 0

    def after_forward(self, model: object, arguments: object, output: Any) -> None:
        """The scores that a processor is handed have penalties in them."""
        self._logits = output.logits[:, -1].to(torch.float32, copy=True)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if not self.saw_logits:
            return scores
        rows = ids.unflatten(0, (-1, self._beams)).clone()
        if self._log_probs.numel():
            parents = (rows[:, :, None, :-1] == self._ids[:, None]).all(-1).int().argmax(-1)
            samples, tokens = torch.arange(len(rows), device=rows.device)[:, None], rows[..., -1].clone()
            self._steps.append((parents, tokens, self._log_probs[samples, parents, tokens]))
        self._ids, self._log_probs = rows, self._logits.to(ids.device).log_softmax(-1).unflatten(0, (-1, self._beams))
        return scores

    def along(self, new_ids: Tensor) -> Tensor:
        """Follow each sample's answer from parent to child."""
        samples = torch.arange(len(new_ids), device=new_ids.device)
        row, found = torch.zeros_like(samples), []
        for chosen, (parents, tokens, log_probs) in zip(new_ids.T, self._steps, strict=False):
            row = ((parents == row[:, None]) & (tokens == chosen[:, None])).int().argmax(-1)
            found.append(log_probs[samples, row])
        if len(found) < new_ids.shape[1]:  # No step came after the last token.
            found.append(self._log_probs[samples, row, new_ids[:, len(found)]])
        return torch.stack(found, dim=1)


def generated_with_log_probs(
    model: Any, *, guards: Sequence[Guard] = (), **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """The new tokens of `generated`, and the log-probability of each, before any penalty or temperature.

    Both are (samples, steps). From a row's end token on, the log-probabilities mean nothing. A model that hands
    generation over to one of its parts shows no logits: it gives what `generated` does, and None.
    """
    recorder = _Recorder(arguments.get("num_beams", 1))
    with generating_module(model).register_forward_hook(recorder.after_forward):
        ids = generated(model, **arguments, logits_processor=[recorder, *guards])
    if not recorder.saw_logits:
        return ids, None
    new_ids = ids[:, arguments["input_ids"].shape[1] :]
    return new_ids, recorder.along(new_ids)

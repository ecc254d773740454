"""Whether samples that share a row stay apart in the model. Packing is on only where that has been shown."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from lit_mm.batches.batch import Collator, Encoded, stand_in
from lit_mm.batches.probes import mixed_probes
from lit_mm.errors import ConfigError, brief, warn
from lit_mm.families.architecture import why_state_leaks
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.small_copy import TOLERANCE, gap, random_model, shrunken, states_of
from lit_mm.families.spec import ModelSpec
from lit_mm.runtime.cache import Store, cache_key

_VERSION = 1
"""Of a remembered result. It also goes up when the check or a family's packed inputs change."""
_INSTEAD = "Set packing=false; group_by_length=true keeps the padding low."


def require_isolation(chat_format: ChatFormat, template: str | None = None) -> None:
    """Refuse a model in which packed samples see each other, and warn where that cannot be known."""
    family = chat_format.family
    if family.cannot_pack:
        raise ConfigError(f"this model cannot be packed: {family.cannot_pack} {_INSTEAD}")
    if family.packing_is_proven:
        return
    if family.config is None:
        vouch = ", or set packs=True in the ModelSpec once you have checked it" * isinstance(family, ModelSpec)
        warn(
            "the model is unknown, so nothing shows that its packed samples do not see each other. "
            f"Pass its config as `model_config`{vouch}."
        )
        return
    try:
        fault = _remembered_fault(chat_format, template)
    except _CannotTell as reason:
        if leak := why_state_leaks(family.config):
            raise ConfigError(f"this model cannot be packed: {leak} {_INSTEAD}") from None
        warn(f"nothing shows that this model's packed samples do not see each other: {reason}")
        return
    if fault:
        raise ConfigError(f"this model cannot be packed: in a small copy of it, {fault}. {_INSTEAD}")


def check_attention(chat_format: ChatFormat, attention: str | None) -> None:
    """Raise now, and not at the first batch, where the family has no packed rows for this kind of attention."""
    if "flash" in (attention or ""):
        row = [stand_in(chat_format, supervised=True)]
        Collator.of(chat_format)([row], packed=True).model_inputs(flash_attention=True)


def packing_gaps(model: Any, chat_format: ChatFormat, samples: Sequence[Encoded]) -> list[float]:
    """For each sample, how far its tokens' states in a packed row are from those that it has alone.

    The samples go in one row and in two, as models find the samples' bounds in other ways where there is one row.
    """
    alone = [states_of(model, Collator.of(chat_format)([[sample]]).model_inputs())[0] for sample in samples]
    forwards, gaps = list(range(len(samples))), [0.0] * len(samples)
    backwards = forwards[::-1]
    for rows in ([[*forwards, 0]], [[*backwards[2:], 0], backwards[:2]]):
        batch = Collator.of(chat_format, multiple=8)([[samples[number] for number in row] for row in rows], packed=True)
        for row, lengths, states in zip(rows, batch.lengths, states_of(model, batch.model_inputs()), strict=True):
            for number, own in zip(row, states[: sum(lengths)].split(list(lengths)), strict=True):
                gaps[number] = max(gaps[number], gap(own, alone[number]))
    return gaps


class _CannotTell(Exception):
    """The small copy cannot be built, or fails on a sample even when it is alone."""


def _remembered_fault(chat_format: ChatFormat, template: str | None) -> str:
    family = chat_format.family
    kind = f"{type(family).__module__}.{type(family).__qualname__}"
    key = cache_key(_VERSION, kind, family.config.to_json_string(use_diff=False), version("transformers"))
    return Store("packing").get(key, lambda: _fault(chat_format, template).encode()).decode()


def _fault(chat_format: ChatFormat, template: str | None) -> str:
    """What goes wrong with packed rows in a small random copy of the model. It is empty if nothing does."""
    samples = mixed_probes(chat_format, template)
    try:
        model = random_model(shrunken(chat_format.family.config))
        if len(chat_format.tokenizer) > model.get_input_embeddings().num_embeddings:  # Tokens were added to it.
            model.resize_token_embeddings(len(chat_format.tokenizer), mean_resizing=False)
        states_of(model, Collator.of(chat_format)([[sample] for sample in samples]).model_inputs())
    except ConfigError as error:
        raise _CannotTell(error) from None
    except Exception as error:  # Each architecture fails in its own way.
        raise _CannotTell(f"a small copy of it fails with {brief(error)}. Run lit-mm verify MODEL --weights.") from None
    try:
        worst = max(packing_gaps(model, chat_format, samples))
    except Exception as error:
        return f"a packed row fails with {brief(error)}"
    return f"sharing a row changes a sample's output by {worst:.1%}" if worst > TOLERANCE else ""

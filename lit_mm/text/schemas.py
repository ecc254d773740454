"""Hold an answer to a JSON schema, through llguidance."""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_mm.errors import ConfigError, DataError

_AS_IN_TRAINING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def grammar_of(schema: str | Mapping[str, object]) -> str:
    """From a schema, or its file. An answer may start with a space, as some templates have it."""
    try:
        from llguidance import LLMatcher
    except ImportError:
        raise ConfigError('`schema` needs llguidance. Install it with pip install ".[schema]".') from None
    try:
        content = json.loads(Path(schema).expanduser().read_bytes()) if isinstance(schema, str) else schema
        compiled = json.dumps({**content, "x-guidance": _AS_IN_TRAINING})
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"cannot read the schema {schema}: {error}") from None
    if not content.keys() & {"type", "properties", "$ref", "anyOf", "oneOf", "allOf"}:
        raise ConfigError(f'{schema} is no JSON schema. Write one as {{"type": "object", "properties": {{...}}}}.')
    grammar = f'start: " "? document\ndocument: %json {compiled}'
    if fault := LLMatcher.validate_grammar(grammar):
        raise ConfigError(f"an answer cannot be held to the schema {schema}: {fault.splitlines()[0]}")
    return grammar


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Any, size: int, end_ids: tuple[int, ...]) -> Any:
    from llguidance.hf import from_tokenizer

    return from_tokenizer(tokenizer, size, list(end_ids) or None)


class HeldToSchema:
    """A logits processor for one call of `generate`. It leaves each row the tokens that its grammar allows next."""

    def __init__(self, grammar: str, tokenizer: Any, end_ids: tuple[int, ...]) -> None:
        self._grammar, self._tokenizer, self._end_ids = grammar, tokenizer, end_ids
        self._matchers: list[Any] = []
        self._ids = torch.empty(0)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        from llguidance import LLMatcher

        if not self._matchers:
            start = LLMatcher(_vocabulary(self._tokenizer, scores.shape[1], self._end_ids), self._grammar, log_level=0)
            if start.is_error():
                raise DataError(f"this model's answers cannot be held to the schema: {start.get_error()}")
            self._matchers = [start] * len(ids)
        else:
            # Beam search reorders the rows, so each goes on from the earlier row that it continues.
            parents = [int((self._ids == row[:-1]).all(dim=1).int().argmax()) for row in ids]
            self._matchers = [self._matchers[parent].deep_copy() for parent in parents]
            for matcher, token in zip(self._matchers, ids[:, -1].tolist(), strict=True):
                matcher.consume_token(token)  # After its end, a matcher allows only the end.
        self._ids = ids.clone()
        biases = np.stack([np.frombuffer(matcher.compute_logit_bias(), np.uint8) for matcher in self._matchers])
        return scores.masked_fill(torch.from_numpy(biases[:, : scores.shape[1]]).to(scores.device) == 0, -torch.inf)

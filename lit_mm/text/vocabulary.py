"""Tokenising in which only the template's control tokens are control tokens, never those that a user spelt out."""

import copy
import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from lit_mm.errors import ConfigError

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

# Unicode reserves U+FDD0 to U+FDEF for a program's internal use. These two are ours; `masking` takes four more.
_BREAK, _ALIAS = "\ufdd0", "\ufdd1"
_UNFIT = re.compile("[\ufdd0-\ufdd5\ud800-\udfff]")
_SPELT_MARK = r"\\ufdd[0-5]"
"""One of those as JSON writes it. In a user's text it must not be taken for the mark itself."""
_TAG = re.compile(r"<\S+>|\[\S+]")

Encoding = tuple[list[int], list[tuple[int, int]]]
"""Ids, and the span of characters of each."""


class Vocabulary:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", reserved: Iterable[str] = ()) -> None:
        """`reserved` are added tokens that count as control tokens though the tokenizer does not flag them."""
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise ConfigError(f"{type(tokenizer).__name__} gives no character offsets. Use a fast tokenizer.")
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = None  # It would add a BOS of its own and trim spaces from the offsets.
        self._backend.encode_special_tokens = False
        reserved = {*reserved, *tokenizer.all_special_tokens}
        self.controls = {
            token.content: number
            for number, token in self._backend.get_added_tokens_decoder().items()
            if (token.special or token.content in reserved) and len(token.content) > 1 and token.content.strip()
        }
        self.control_pattern = _any_of(self.controls)
        self._control = re.compile(f"{self.control_pattern}|{_SPELT_MARK}")
        self._guard(self.controls)
        self.bos_id = tokenizer.bos_token_id if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else None
        """Set when the tokenizer starts every text with it."""

    def _guard(self, tokens: Iterable[str]) -> None:
        self._guarded = frozenset(tokens)
        self._guarded_token = re.compile(_any_of(self._guarded))
        self._control_or_markup = re.compile(f"{self._guarded_token.pattern}|{_SPELT_MARK}")

    def for_template(self, source: str) -> "Vocabulary":
        """One that also knows the template's markup: added tokens like `<tool_call>` that are not special."""
        added = (token.content for token in self._backend.get_added_tokens_decoder().values())
        markup = {token for token in added if _TAG.fullmatch(token) and token in source} - self._guarded
        if not markup:
            return self
        wider = copy.copy(self)
        vars(wider).pop("_twin", None)
        wider._guard(self._guarded | markup)
        return wider

    def escape(self, text: str, markup: bool = False) -> str:
        """A user's text, with each spelt-out control token broken up until `resolve`. With `markup`, that as well."""
        text, count = _UNFIT.sub("\ufffd", text), 1
        pattern = self._control_or_markup if markup else self._control
        while count:
            text, count = pattern.subn(lambda found: found[0][0] + _BREAK + found[0][1:], text)
        return text

    def resolve(self, text: str) -> tuple[str, bool]:
        """The text to tokenise, and whether its true control tokens had to be swapped for aliases."""
        if _BREAK not in text:
            return text, False
        return self._guarded_token.sub(lambda found: _ALIAS + found[0][1:], text).replace(_BREAK, ""), True

    def head(self, text: str, tokens: int) -> str:
        """A start of the text that begins with the same `tokens` tokens, and has well more. Else the whole text."""
        enough = 2 * tokens + 256  # Where a text ends changes only its last few tokens.
        length = 4 * enough
        while length < len(text):
            start = text[:length]
            if self.count(start) >= enough:
                return start
            length *= 2
        return text

    def count(self, text: str) -> int:
        """The tokens of a user's text on its own, without its outer white space."""
        return len(self._backend.encode(_UNFIT.sub("\ufffd", text.strip()), add_special_tokens=False))

    def encode(self, text: str, aliased: bool = False) -> Encoding:
        backend, true_ids = self._twin if aliased else (self._backend, {})
        encoding = backend.encode(text, add_special_tokens=False)
        return [true_ids.get(number, number) for number in encoding.ids] if aliased else encoding.ids, encoding.offsets

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only by their aliases, and the way from its ids back to the true ones.

        It reads the whole text at once. Tokenising the pieces between control tokens apart would give other ids,
        as SentencePiece puts a space before each piece.
        """
        layout = json.loads(self._backend.to_str())
        layout["added_tokens"] = []
        if layout["model"]["type"] == "Unigram":
            for piece in layout["model"]["vocab"]:
                piece[0] = _BREAK + piece[0] if piece[0] in self._guarded else piece[0]
        twin, true_ids = Tokenizer.from_str(json.dumps(layout)), dict[Any, int]()
        for number, token in self._backend.get_added_tokens_decoder().items():
            name = _ALIAS + token.content[1:] if token.content in self._guarded else token.content
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            twin.add_tokens([AddedToken(name, **flags)])
            true_ids[twin.token_to_id(name)] = number
        return twin, true_ids


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"

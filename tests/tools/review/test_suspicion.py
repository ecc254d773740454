from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lit_mm.families.registry import family_of
from lit_mm.tools.review.suspicion import ScoredRow, Speller, suspicion_of


def spelt(family, ids):
    row = ScoredRow(ids, np.ones(len(ids)), np.ones(len(ids), bool), 0)
    return Speller(family)(row, slice(0, len(ids)))


@settings(max_examples=50)
@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=12))
def test_tokens_join_to_the_text_and_keep_all_its_loss(text):
    family = family_of("tiny")
    ids = family.tokenizer.encode(text, add_special_tokens=False)
    tokens = spelt(family, ids)
    assert "".join(token.text for token in tokens) == text
    assert sum(token.loss for token in tokens) == len(ids)


def test_spaces_stay_under_a_tokenizer_that_drops_the_first():
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁red": 1, "▁box": 2}, "▁a"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    family = SimpleNamespace(text_of=lambda ids: tokenizer.decode(list(ids)))
    assert [token.text for token in spelt(family, [0, 1, 2])] == ["a", " red", " box"]


def test_the_last_answer_keeps_its_gaps_and_earlier_ones_are_runs():
    supervised = np.array([0, 1, 1, 0, 1, 0, 1, 0, 1, 0], bool)
    assert ScoredRow([0] * 10, np.zeros(10), supervised, 6).answers() == [slice(1, 3), slice(4, 5), slice(6, 9)]


def test_one_wrong_word_in_a_long_answer_outranks_a_longer_answer_that_is_right():
    wrong, longer = np.array([0.1] * 50 + [8.0]), np.array([0.5] * 500)
    assert suspicion_of(wrong) > suspicion_of(longer)
    assert suspicion_of(np.array([1.0, np.nan])) == pytest.approx(np.inf)

import json

from hypothesis import given
from hypothesis import strategies as st

from lit_mm.tools.review.page_data import as_json, character_diff

TEXTS = st.text("ab\n😀", max_size=12)


@given(TEXTS, TEXTS)
def test_a_diff_gives_back_both_texts_and_marks_only_what_differs(truth, prediction):
    parts = list(character_diff(truth, prediction))
    assert ("".join(part[0] for part in parts), "".join(part[-1] for part in parts)) == (truth, prediction)
    assert all(part[0] != part[1] for part in parts if len(part) == 2)


@given(st.text('<\\/u"\0\r\u2028\ud800é😀'))
def test_any_text_survives_the_page_as_json_without_markup(text):
    written = as_json(text).encode()
    assert b"<" not in written and json.loads(written) == text

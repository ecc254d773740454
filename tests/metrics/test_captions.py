import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from lit_mm.metrics.captions import Bleu4, CiderD, RougeL, tokenise
from lit_mm.results import Target
from lit_mm.samples import Answer
from tests.support import dump


def test_scores_equal_pycocoevalcaps_on_real_captions(data):
    """Each image's first caption is scored against its others."""
    samples = dump(data / "coco/annotations/captions_val2017.json")
    said, targets = (
        [s["captions"][0] for s in samples],
        [Target(s["key"], answers=tuple(map(Answer, s["captions"][1:]))) for s in samples],
    )
    tokenised = {s["key"]: [" ".join(tokenise(caption)) for caption in s["captions"]] for s in samples}
    sides = {key: texts[1:] for key, texts in tokenised.items()}, {key: texts[:1] for key, texts in tokenised.items()}
    assert float(Bleu4()(said, targets)["bleu4"]) == pytest.approx(Bleu(4).compute_score(*sides)[0][3], abs=1e-6)
    assert float(CiderD()(said, targets)["cider"]) == pytest.approx(Cider().compute_score(*sides)[0], abs=1e-9)
    assert float(RougeL()(said, targets)) == pytest.approx(Rouge().compute_score(*sides)[0], abs=1e-9)


def test_tokens_are_the_treebanks_less_punctuation():
    assert tokenise("A man's T-shirt doesn't cost 1,000.50!") == [
        "a",
        "man",
        "'s",
        "t-shirt",
        "does",
        "n't",
        "cost",
        "1,000.50",
    ]


def test_other_scripts_keep_their_vowels_and_need_no_spaces():
    assert tokenise("लाल कार। 一只狗。") == ["लाल", "कार", "一", "只", "狗"]

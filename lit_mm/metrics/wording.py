"""Whether a free answer says what a short true one does. The rules about whole sentences know English only."""

import re
import unicodedata
from functools import lru_cache

Words = tuple[str, ...]

_MARKS = {"<=": "≤", ">=": "≥", "!=": "≠", "&": " and ", "**": "", "`": "", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_REWRITES = (
    (r"[\N{HYPHEN}-\N{EN DASH}]", "-"),
    (r"(?<![\w)\]%-])-(?=[^\s-])|^- ?(?=\d)|(?<=\w)-(?![\w-])|(?<=\de)-", "\N{MINUS SIGN}"),  # -5, A- and 1e-5.
    (r"-", " "),  # What is left joins words.
    (r"\b(?:an?|the) (?=\w)", ""),
    (r"(?<=[^\W\d])[.'](?=[^\W\d])", ""),  # U.S. and don't.
    (r"(?<=\d),(?=\d{3}(?!\d))|(?<=\d)\.0+(?!\.?\d)", ""),  # 1,000 and 5.0.
    (r"(?<![\w.])\.(?=\d)", "0."),
)
_WORD = re.compile(r"\d+(?:[.,:/]\d+)*|[^\W\d_]+|\S")
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {"none": "0", **{word: str(number) for number, word in enumerate(_NUMBERS.split())}}

_ANNOUNCEMENT = re.compile(r"^\W*(?:(?:the |final )?answer(?: is\b:?|:))", re.IGNORECASE)
_VERDICTS = (("yes",), ("no",))
_SET_OFF_VERDICT = re.compile(r"(?is)\W*(yes|no)[*\s]*(?:$|[,;:!\n\N{EM DASH}]|\.(?! ?\d)|- )(.*)")
_FIRST_SENTENCE = re.compile(r"(?:\S+\s+){2,}?\S+?[.!](?=\s)")
_DENIALS = {"no", "not", "isnt", "arent", "wasnt", "werent", "doesnt", "dont", "didnt", "cannot", "cant"}
_EMPTY = """it its this that these there theres they he she i you we is are was were be been do does did has have can
of in on to any image picture photo see seen show shows shown appear appears visible present evidence"""
_FILLERS = set(_EMPTY.split())
"""Words that make a sentence of an answer, and add nothing to it."""


@lru_cache(maxsize=256)  # A prediction and its question meet each of ten answers.
def words_of(text: str) -> Words:
    """The words, numbers and signs of a text, without case, punctuation and articles. "Two" is "2"."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    for mark, meant in _MARKS.items():
        plain = plain.replace(mark, meant)
    for pattern, meant in _REWRITES:
        plain = re.sub(pattern, meant, plain)
    kept = (word for word in _WORD.findall(plain) if word in "%#*" or unicodedata.category(word[0])[0] != "P")
    return tuple(_DIGITS.get(word, word) for word in kept) or tuple(text.split())


def is_same(said: str, truth: str, question: str) -> bool:
    """Whether both have the same words. A leading yes or no is the whole answer where the other is just yes or no."""
    if words_of(truth) in _VERDICTS:
        return _leading_verdict(said, words_of(question)) == words_of(truth)
    (verdict, rest), (true_verdict, true_rest) = _split_verdict(said), _split_verdict(truth)
    if verdict and true_verdict:
        return verdict == true_verdict and rest in ((), true_rest)
    return words_of(said) == words_of(truth) or (bool(rest) and rest == true_rest)


def is_right(said: str, truth: str, question: str) -> bool:
    """As `is_same`, or the first sentence puts the true answer into the question's own words: "The car is red."."""
    stated = _ANNOUNCEMENT.sub("", said).strip()
    if is_same(said, truth, question) or is_same(stated, truth, question):
        return True
    sentence = first[0] if (first := _FIRST_SENTENCE.match(stated)) else stated
    ours, theirs, asked = words_of(sentence), words_of(truth), words_of(question)
    if "?" in sentence or not theirs:
        return False
    if theirs in _VERDICTS:
        return _implied_verdict(ours, words_of(question.partition("?")[0])) == theirs
    alternatives = {word for at, joint in enumerate(asked) if joint == "or" for word in asked[at - 1 : at + 2]}
    harmless = (_FILLERS | set(filter(str.isalpha, asked))) - alternatives - _DENIALS - {"and"}
    starts = (at for at in range(len(ours)) if ours[at : at + len(theirs)] == theirs)
    return any({*ours[:at], *ours[at + len(theirs) :]} <= harmless for at in starts)


def _split_verdict(text: str) -> tuple[Words, Words]:
    """The yes or no that stands alone at the start, if one does, and the words after it."""
    if found := _SET_OFF_VERDICT.match(text):
        return words_of(found[1]), words_of(found[2])
    return (), words_of(text)


def _leading_verdict(text: str, asked: Words) -> Words:
    """The yes or no that opens a text. "Yes or no" has none. Nor has "no entry", unless an entry was asked about."""
    verdict, rest = _split_verdict(text)
    if not verdict:
        verdict, rest = rest[:1], rest[1:]
        if verdict == ("no",) and not set(rest[:1]) <= {*_FILLERS, *asked}:
            return ()
    wavers = rest[:1] in (("or",), ("and",)) or (rest in _VERDICTS and rest != verdict)
    return () if wavers else verdict


def _implied_verdict(said: Words, asked: Words) -> Words:
    """Of a sentence that has just the words of the question: yes, or no if it adds a denial."""
    ours, theirs = set(said) - _FILLERS, set(asked) - _FILLERS
    if not theirs or theirs & _DENIALS or ours - _DENIALS != theirs:
        return ()
    return ("no",) if ours & _DENIALS else ("yes",)

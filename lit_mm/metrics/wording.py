"""Whether a free answer says what a short true one does. The rules about whole sentences know English only."""

import re
import unicodedata
from functools import lru_cache

Words = tuple[str, ...]

MINUS = "\N{MINUS SIGN}"
_MARKS = {"<=": "≤", ">=": "≥", "!=": "≠", "&": " and ", "**": " ", "`": "", "percent": "%"}
_UNITS = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {
    "none": 0,
    **{word: number for number, word in enumerate(f"{_UNITS} {_TEENS}".split())},
    **{word: 10 * number for number, word in enumerate(_TENS.split(), 2)},
}
_NUMBER_IN_WORDS = re.compile(
    rf"\b(?:(?:{_TENS.replace(' ', '|')})[ -](?:{_UNITS.replace(' ', '|')})|{'|'.join(_NUMBERS)})\b"
)
_REWRITES = (
    (r"[\N{ZERO WIDTH SPACE}-\N{RIGHT-TO-LEFT MARK}\N{BYTE ORDER MARK}\N{COMBINING DOT ABOVE}]", ""),
    (r"\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    (r"(?<!\w)\*(\w[^*]*)\*", r"\1"),  # Markdown's emphasis.
    (r"\b(?:an|the|a(?! (?:\w|and|or|is|positive|negative)\b)) (?=[\"'(]?\w)", ""),  # Not the A of "A or B".
    (r"[\N{HYPHEN}-\N{EM DASH}]", "-"),
    (r"(?<![\w)\]%-])-(?=[^\s-])|(?:^-|(?<=[=<>≤≥(] )-|\bminus) ?(?=\d)", MINUS),  # -5, x = - 5 and minus 5.
    (r"(?<=\w)-(?![\w-])|(?<=\w )-$|(?<=\de)-", MINUS),  # A- and 1e-5. Any other hyphen joins words.
    (r"[/\N{FRACTION SLASH}] ?(?=\d)", "÷"),
    (r"(?<=\d) ?: ?(?=\d)", ":"),
    (r"^([^'\"]*\d)'(?![a-z])", "\\1\N{PRIME}"),  # Feet, where no quotation was opened.
    (r"^([^'\"]*\d)\"", "\\1\N{PRIME}\N{PRIME}"),  # Inches.
    (r"(?<=[^\W\d])[.'](?=[^\W\d])", ""),  # U.S. and don't.
    (r"(?<=\d),(?=\d{3}(?!\d))", ""),  # 1,000.
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<![\d.])(\d+)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)", r"\1\2"),  # 5.0 and 2.50.
)
_WORD = re.compile(r"\d+(?:[.:]\d+)*|[^\W\d_]+|\S")
_MEANINGFUL_PUNCTUATION = "%‰#*\N{PRIME}"

_YES = "yes true ja oui sí sì sim да 是 是的 はい 네 نعم हाँ"
_NO = "no false nein non não нет 否 不是 いいえ 아니요 لا नहीं"
_END_OF_VERDICT = re.compile(r"[,;:!\n…。、،।\N{FULLWIDTH COMMA}\N{EM DASH}]|\.(?! ?\d)|[-\N{EN DASH}] ")
_END_OF_SENTENCE = re.compile(r"(?<=[.!])(?<!^\d\.)\s+|\n\s*")
_ANNOUNCEMENT = re.compile(r"^\W*(?:(?:the |final )?answer(?: is\b:?|:))", re.IGNORECASE)
_HEDGES = {"or", "maybe", "perhaps", "possibly", "actually"}
_NO_DENIAL = {"idea", "clue", "way", "doubt"}
"""After these, "no" does not answer the question."""
DENIALS = {"no", "not", "isnt", "arent", "wasnt", "werent", "doesnt", "dont", "didnt", "cannot", "cant"}
_EMPTY = """it its this that these there theres they he she i you we is are was were be been do does did has have can
of in on to any image picture photo see seen show shows shown appear appears visible present evidence"""
_FILLERS = set(_EMPTY.split())
"""Words that make a sentence of an answer, and add nothing to it."""


@lru_cache(maxsize=256)  # A prediction and its question meet each of ten answers.
def words_of(text: str) -> Words:
    """The words, numbers and signs of a text, without case, punctuation and articles. "Two" is "2"."""
    plain = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞⁰¹²³⁴-⁹])", " ", text)  # Else 2² would become 22.
    plain = " ".join(unicodedata.normalize("NFKC", plain).casefold().split())
    plain = re.sub(r"\d", lambda digit: str(int(digit[0])), plain)  # Of any script.
    plain = _NUMBER_IN_WORDS.sub(lambda found: str(sum(_NUMBERS[word] for word in re.split("[ -]", found[0]))), plain)
    for mark, meant in _MARKS.items():
        plain = plain.replace(mark, meant)
    plain = " ".join(plain.split())
    for pattern, meant in _REWRITES:
        plain = re.sub(pattern, meant, plain)
    words = _WORD.findall(plain)
    kept = tuple(word for word in words if word in _MEANINGFUL_PUNCTUATION or unicodedata.category(word[0])[0] != "P")
    return kept or tuple(text.split())


_VERDICTS = {words_of(word): word in _YES.split() for word in f"{_YES} {_NO}".split()}
"""Whether each word for yes or no affirms."""


def final_answer(text: str) -> str:
    """Without the reasoning before it, and the tags or LaTeX commands around it."""
    text = text.rpartition("</think>")[2].replace("<answer>", "answer: ").replace("</answer>", "")
    return re.sub(r"\\(?:boxed|text\w*)", "", text).strip()


def is_same(said: str, truth: str, question: str) -> bool:
    """Whether both have the same words. A leading yes or no is the whole answer where the other is just yes or no."""
    if words_of(said) == words_of(truth):
        return True
    if words_of(truth) in _VERDICTS:
        return _leading_verdict(said, question) == _VERDICTS[words_of(truth)]
    (verdict, rest), (true_verdict, true_rest) = _split_verdict(said), _split_verdict(truth)
    if verdict is not None and true_verdict is not None:
        ours, theirs = (_content(words_of(text)) for text in (rest, true_rest))
        unasked = tuple(word for word in theirs if word in ours or word not in words_of(question))
        return verdict == true_verdict and ours in ((), unasked)
    return bool(words_of(rest)) and words_of(rest) == words_of(true_rest)


def is_right(said: str, truth: str, question: str) -> bool:
    """As `is_same`, or the first sentence puts the true answer into the question's own words: "The car is red."."""
    stated = _ANNOUNCEMENT.sub("", final_answer(said)).strip()
    if is_same(said, truth, question) or is_same(stated, truth, question):
        return True
    verdict, rest = _split_verdict(stated)
    sentence, theirs = _first_sentence(rest), words_of(truth)
    if "?" in sentence or not theirs:
        return False
    if theirs in _VERDICTS:
        return verdict is None and _implied_verdict(sentence, question) == _VERDICTS[theirs]
    return any(_states(words_of(text), theirs, question) for text in (sentence, rest))


def _content(words: Words) -> Words:
    return tuple(word for word in words if word not in _FILLERS)


def _first_sentence(text: str) -> str:
    """The whole text where it is a list of short answers, or the next sentence takes the first one back."""
    first, second, *_ = *_END_OF_SENTENCE.split(text, maxsplit=2), ""
    is_list = max(len(first.split()), len(second.split())) < 3
    takes_back = _HEDGES.intersection(words_of(second)[:1]) or _split_verdict(second)[0] is False
    return text if is_list or takes_back else first


def _states(said: Words, truth: Words, question: str) -> bool:
    """Whether the words are the true ones, amid fillers and words of the question that are no rival answers."""
    if truth == ("0",) and len(said) > 1:  # There are no dogs.
        said = tuple("0" if word == "no" else word for word in said)
    lists_answers = set(truth) <= set(words_of(question))
    asked = words_of(re.sub(r"[,;/]", " or ", question) if lists_answers else question)
    rivals = {word for at, joint in enumerate(asked) if joint == "or" for word in asked[at - 1 : at + 2]}
    repeated = {word + ending for word in asked if word.isalpha() for ending in ("", "s")}
    harmless = (_FILLERS | repeated) - rivals - DENIALS - {"and"}
    others = [at for at, word in enumerate(said) if word not in harmless]
    for start in range(len(said)):
        is_qualified = start == 1 and said[0] not in _FILLERS  # "Left kidney" for "kidney".
        end = start + len(truth)
        covers_others = not others or start <= others[0] <= others[-1] < end
        if said[start:end] == truth and covers_others and not is_qualified:
            return True
    return False


def _split_verdict(text: str) -> tuple[bool | None, str]:
    """The yes or no that stands alone at the start, if one does, and the text after it."""
    head, rest, *_ = *_END_OF_VERDICT.split(text.strip(), maxsplit=1), ""
    verdict = _VERDICTS.get(words_of(head))
    return verdict, text if verdict is None else rest.strip()


def _leading_verdict(text: str, question: str) -> bool | None:
    """The yes or no that opens a text. "Yes or no" has none. Nor has "no entry", unless an entry was asked about."""
    verdict, rest = _split_verdict(text)
    words = words_of(rest)
    if verdict is None:
        first, words = words[:1], words[1:]
        is_sentence = not _NO_DENIAL.intersection(words[:1]) and {*_FILLERS, *words_of(question)}.intersection(words)
        if first != ("yes",) and not (first == ("no",) and is_sentence):
            return None
        verdict = _VERDICTS[first]
    further = words[1:2] if words[:1] == ("and",) else tuple(word for word in words if word not in _HEDGES)
    wavers = words[:1] == ("or",) or _VERDICTS.get(further, verdict) != verdict
    return None if wavers else verdict


def _implied_verdict(sentence: str, question: str) -> bool | None:
    """Of a sentence that has just the words of the question, in their order: yes, or no if it adds a denial."""
    ours, theirs = _content(words_of(sentence)), _content(words_of(question.partition("?")[0]))
    undenied = tuple(word for word in ours if word not in DENIALS)
    return ours == undenied if theirs and undenied == theirs else None

"""The options that a free answer to a multiple-choice question chooses."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from lit_mm.metrics.wording import DENIALS, MINUS, final_answer, is_same, words_of

# Before a word, "A" and "I" are words themselves, unless that word can only follow a letter.
_LETTER = r"(?<![\w'-])(?![AI] (?!(?:is|and|or|because|since|as)\b)[a-z0-9])[A-Z](?![\w'-]|\.\w)"
_SEVERAL = rf"[(\[]?{_LETTER}[)\]]?(?:(?:,? and |,? or |\s*[,&/;]\s*| )[(\[]?{_LETTER}[)\]]?)*"
_CUE = re.compile(
    r"(?:\banswers?\b(?:(?: is| are| would be| should be)\s*:?|\s*[:\n])|答案[是为]?\W?)\s*", re.IGNORECASE
)
_BARE_CUE = re.compile(r"\banswers?\s+", re.IGNORECASE)
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence),? (?:it is |it's |it must be |I choose )?", re.IGNORECASE)
_REMARK = re.compile(r" (?!because|since|as\b|(?:is|are) (?:the )?(?:correct|right|best|answer))[a-z]")
"""After a letter: words about that option, as in "A is green", which do not choose it."""
_OPENING = re.compile(rf"(?i:options? |choices? )?({_SEVERAL})")
_DENIAL = r"(?: is| are)(?: not|n't| wrong| incorrect)"
_CHANGES_MEANING = rf" (?:{'|'.join(DENIALS)}|[{MINUS}<>≤≥≠√])"


def chooses(text: str, label: str, options: Sequence[str]) -> bool:
    """Whether the text chooses just the label's letters. A label of all letters is an order, which must match."""
    chosen, right = chosen_letters(text, options), label.split(", ")
    return chosen == right if len(right) == len(options) else set(chosen) == set(right)


def chosen_letters(text: str, options: Sequence[str]) -> list[str]:
    """In the text's order. Empty where the text chooses none, or wavers between several.

    What follows the last "answer is" counts first; then a conclusion, "so B"; then the letters that open the text;
    and then an option's own words.
    """
    if text.strip() in options and len(text.strip()) > 1:
        return [ascii_uppercase[options.index(text.strip())]]
    text, options = _plain(final_answer(text)), [_plain(option) for option in options]
    text = re.sub(r"^\(?[a-z][).] ", lambda letter: letter[0].upper(), text)
    if stated := _whole(text, options):
        return stated
    for rest in _after(_CUE, text):
        if stated := _whole(rest.partition("\n")[0], options) or _opening(rest, options, announced=True):
            return stated
    for rest in (*_after(_CONCLUSION, text), text, *_after(_BARE_CUE, text)):
        if stated := _opening(rest, options):
            return stated
    same = [letter for letter, option in zip(ascii_uppercase, options, strict=False) if is_same(text, option, "")]
    return same if len(same) == 1 else _mentioned(text, options)


def _after(cue: re.Pattern[str], text: str) -> list[str]:
    """What follows each cue, the last one first."""
    return [text[match.end() :] for match in cue.finditer(text)][::-1]


def _plain(text: str) -> str:
    """Without the marks of Markdown and LaTeX."""
    return re.sub(r"\\(?:boxed|text\w*)|[*${}`\"]", "", text).strip()


def _words(text: str) -> str:
    return " ".join(words_of(text))


def _whole(text: str, options: Sequence[str]) -> list[str]:
    """The text is one letter, one option's words, or letters run together."""
    letters, bare = ascii_uppercase[: len(options)], text.strip("()[].: ")
    if len(bare) == 1 and bare in letters:
        return [bare]
    same = [letter for letter, option in zip(letters, options, strict=True) if _words(option) == _words(text) != ""]
    if same:
        return same[:1]
    run = list(bare.upper() if len(bare) == 1 else bare)
    return run if set(run) <= set(letters) and (run == sorted(set(run)) or sorted(run) == list(letters)) else []


def _opening(text: str, options: Sequence[str], announced: bool = False) -> list[str]:
    match = _OPENING.match(text)
    if not match or re.search(" or |/", match[1]) or re.match(_DENIAL, text[match.end() :]):
        return []
    if not announced and _REMARK.match(text, match.end()):
        return []
    letters = list(dict.fromkeys(re.findall("[A-Z]", match[1])))
    return letters if set(letters) <= set(ascii_uppercase[: len(options)]) else []


def _mentioned(text: str, options: Sequence[str]) -> list[str]:
    """The one option that the text names anywhere, and does not deny."""
    texts = dict(zip(ascii_uppercase, (f" {_words(option)} " for option in options), strict=False))
    text = re.sub(rf"\(?\b[A-Z]\)?{_DENIAL}|\bnot \(?[A-Z]\b\)?", "", text)
    marked = {"".join(found) for found in re.findall(r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b", text)}
    said, worded = f" {_words(text)} ", set()
    for letter in sorted(texts, key=lambda letter: -len(texts[letter])):  # "Dark blue" is no mention of "blue".
        words = texts[letter]
        if words in said and not re.fullmatch(r" [a-z]? ", words):
            worded |= set() if re.search(_CHANGES_MEANING + re.escape(words), said) else {letter}
            said = said.replace(words, " | ")
    for found in (marked, worded, set(re.findall(_LETTER, text))):
        if found := found & set(texts):
            return list(found) if len(found) == 1 else []
    return []

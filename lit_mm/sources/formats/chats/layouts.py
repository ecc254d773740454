"""Where a record keeps its turns: in one list, or in fields such as `query`, `response`, `chosen` and `rejected`."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import Message, after_last_question
from lit_mm.sources.formats.chats.turns import Said, TurnReader, is_turn, is_turn_or_exchange
from lit_mm.sources.parsing.records import Record, as_cell_list, as_list, as_text, parsed_text

_PROMPTS = "question", "prompt", "instruction", "input"
CHOSEN = "chosen", "chosen_response"
_ANSWERS = *CHOSEN, "response", "completion", "output"
REJECTED = "rejected", "rejected_response", "rejected_messages"
SPREAD_FIELDS = *_PROMPTS, *_ANSWERS, *REJECTED, "history", "tools"
_TRANSCRIPT = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def list_of_turns(record: Record) -> str | None:
    """The role under which the record lists its turns."""
    if record.look("turns") is not None:
        return "turns"
    if is_turn_or_exchange(next(iter(as_cell_list(record.look("texts"))), None)):
        return "texts"
    first = next(iter(as_cell_list(record.look("contents"))), None)
    return "contents" if is_turn(first) or (isinstance(first, dict) and "parts" in first) else None


def request_in(record: Record) -> Record | None:
    """The `input` of OpenAI's preference pairs, which holds the `messages` and the `tools`."""
    value = record.look("input")
    return Record(record.get("input")) if isinstance(value, dict) and "messages" in value else None


def is_spread(record: Record) -> bool:
    """Whether the turns are fields of the record, and no other format finds a label of its own there."""
    if record.has("answer") or (record.has("image") and any(map(record.has, ("caption", "text", "words")))):
        return False
    if any(map(record.has, _PROMPTS)) and any(map(record.has, _ANSWERS)):
        return True
    return _are_turns(record.look("prompt")) or (record.has("chosen") and record.has("rejected"))


def has_prompt(record: Record) -> bool:
    """Whether a pair brings its own: in fields, or inside its answers, which then are turns or place the image."""
    if list_of_turns(record) or any(map(record.has, _PROMPTS)):
        return True
    chosen = record.look(*CHOSEN)
    return _are_turns(chosen) or any(sign in str(chosen) for sign in ("<image>", "<video>", "Human:"))


def question_columns(record: Record) -> dict[str, str]:
    """The `columns` under which a record whose turns are plain fields is a question. Empty for any other."""
    question, answer = record.field_for(*_PROMPTS), record.field_for(*_ANSWERS)
    values = record.look(*_PROMPTS), record.look(*_ANSWERS)
    if list_of_turns(record) or None in values or any(map(_are_turns, values)):
        return {}
    has_input = question == record.field_for("instruction") and record.look("input") is not None
    return {"question": question, "answer": answer} | ({"hint": record.field_for("input")} if has_input else {})


def may_show_media(record: Record) -> bool:
    """Whether it has a field for them, or turns that can name their own."""
    prompt = record.look(*_PROMPTS, *CHOSEN)
    named = any(map(record.has, ("image", "video"))) or isinstance(prompt, list | dict) or "<img>" in str(prompt)
    return named or list_of_turns(record) is not None


def read_turns(record: Record, reader: TurnReader, desirable: bool) -> tuple[list[Said], list[Message]]:
    """The conversation with its chosen answer, and what the record rejects in place of that answer."""
    opening = _system(record, reader)
    if listing := list_of_turns(record):
        asked = reader.turns(as_list(record.opened(listing)))
        unanswered = bool(asked) and asked[-1].message.role == "user"
        answer = _answer(record, reader, _ANSWERS if unanswered else CHOSEN)
    elif any(map(record.has, _PROMPTS)) or any(map(record.has, CHOSEN)):
        asked = _history(record, reader) + _prompt(record, reader)
        answer = _answer(record, reader, _ANSWERS)
    else:
        asked, answer = record.need("turns"), []
    worse = _answer(record, reader, REJECTED)
    if not asked and reader.media.source.wants_pairs and not (answer and worse):
        return opening + answer, [said.message for said in worse]  # The task names the empty answer.
    if not asked and len(answer) == len(worse) == 1:
        asked, answer, worse = _split_at_difference(reader, answer[0].message.text, worse[0].message.text)
    turns = _answered(record, asked, answer)
    if reader.media.source.wants_pairs:
        rejected = _other_answer(turns, answer, worse)
    else:
        rejected = _rejected(record, turns, worse)
    if not desirable:
        way_out = f"To train on them, set `ignore: [{record.field_for('kto_tag', 'label')}]`"
        reader.media.source.notes[f"answers that their record marks as undesirable carry no loss. {way_out}"] += 1
        start = _answer_start(turns)
        turns[start:] = [_untrained(said) for said in turns[start:]]
    return opening + turns, rejected


def _are_turns(value: Any) -> bool:
    """Whether it is a turn or a list of them, perhaps as JSON text."""
    if isinstance(value, str):
        value = parsed_text(value) if "content" in value or "value" in value else None
    return is_turn(next(iter(as_list(value)), None))


def _system(record: Record, reader: TurnReader) -> list[Said]:
    value = record.get("system", "system_instruction") or None
    if isinstance(value, dict):  # Gemini's, whose role says nothing.
        value.get("role")
        value = Record(value).need("parts")
    if isinstance(value, list):
        return reader.spoken("system", value)
    return [] if value is None else [Said(Message("system", as_text(value, "system prompt")))]


def _history(record: Record, reader: TurnReader) -> list[Said]:
    turns = []
    for item in as_list(record.opened("history")):
        if isinstance(item, dict):
            turns += reader.turns([item])
        elif isinstance(item, list | tuple) and len(item) == 2:
            turns += reader.spoken("user", item[0]) + reader.spoken("assistant", item[1])
        else:
            raise DataError(f"`history` must list pairs of a question and its answer, not {str(item)[:60]!r}.")
    return turns


def _prompt(record: Record, reader: TurnReader) -> list[Said]:
    if request := request_in(record):
        return reader.turns(as_list(request.opened("messages")))
    named_first = sorted(_PROMPTS, key=lambda role: not record.is_named(role))
    role = next((role for role in named_first if record.look(role) is not None), None)
    if role is None:
        if any(map(record.has, _PROMPTS)):
            raise DataError("the question is empty.")
        return []
    if _are_turns(record.look(role)):
        return reader.turns(as_list(record.opened(role)))
    if role == "instruction" and record.look("input") is not None:
        lines = as_text(record.get(role), "instruction").strip(), as_text(record.get("input"), "input")
        return reader.spoken("user", "\n".join(lines))
    return reader.spoken("user", record.get(role))


def _answer(record: Record, reader: TurnReader, roles: tuple[str, ...]) -> list[Said]:
    """Text, parts, a turn, or a list of turns that may repeat the conversation before it."""
    value = record.look(*roles)
    if value is None or value == [] or (isinstance(value, bool) and roles != _ANSWERS):
        return []
    if _are_turns(value):
        return reader.turns(as_list(record.opened(*roles)))
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
        raise DataError(f"`{record.field_for(*roles)}` lists {len(value)} answers. Give each a record of its own.")
    if isinstance(value, str) and value.startswith("\n\nHuman:"):  # As in Anthropic's preference data.
        pieces = _TRANSCRIPT.split(record.get(*roles))
        return reader.turns(
            {"role": who, "content": text} for who, text in zip(pieces[1::2], pieces[2::2], strict=True)
        )
    return reader.spoken("assistant", record.get(*roles))


def _split_at_difference(reader: TurnReader, chosen: str, worse: str) -> tuple[list[Said], list[Said], list[Said]]:
    """TRL's implicit prompt in plain text: the whole words with which both texts begin."""
    alike = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, worse, strict=False)))
    shared = re.match(r"(.*\S)\s", chosen[:alike], re.DOTALL)
    if shared is None:
        raise DataError("the record has no `prompt`, and `chosen` and `rejected` do not begin with the same words.")
    better, other = (reader.spoken("assistant", text[shared.end() :]) for text in (chosen, worse))
    return reader.spoken("user", shared[1]), better, other


def _answer_start(turns: list[Said]) -> int:
    return after_last_question([said.message for said in turns])


def _dialogue(turns: list[Said]) -> list[tuple[str, str]]:
    return [(said.message.role, said.message.text.strip()) for said in turns if said.message.role != "system"]


def _answered(record: Record, asked: list[Said], answer: list[Said]) -> list[Said]:
    if not answer:
        return asked
    ours, theirs = _dialogue(asked), _dialogue(answer)
    if _answer_start(answer) and ours and (theirs[: len(ours)] == ours or (len(ours) == 1 and ours[0] in theirs)):
        has_system = answer[0].message.role == "system"
        return [said for said in asked if said.message.role == "system" and not has_system] + answer
    if asked and asked[-1].message.role == "assistant":
        if ours[-len(theirs) :] == theirs:
            return asked
        role = next(role for role in _ANSWERS if record.look(role) is not None)
        raise record.refusal(role, "is an answer, and the turns end with another", "train on the turns alone")
    return asked + answer


def _rejected(record: Record, turns: list[Said], worse: list[Said]) -> list[Message]:
    if not worse:
        return []
    start, own_start = _answer_start(worse), _answer_start(turns)
    cause = None
    if own_start == len(turns):
        cause = "has no chosen answer to stand against"
    elif start and _dialogue(worse[:start]) != _dialogue(turns[:own_start]):
        cause = "differs from the chosen conversation before the last answer"
    elif any(said.slots or said.videos for said in worse[start:]):
        cause = "holds images of its own"
    if cause:
        role = next(role for role in REJECTED if record.look(role) is not None)
        raise record.refusal(role, cause, "read the record without it")
    return [said.message for said in worse[start:]]


def _other_answer(turns: list[Said], answer: list[Said], worse: list[Said]) -> list[Message]:
    """For a task that wants pairs: all that stands in place of the turns after the last question.

    Where the prompts differ it is the whole conversation, which the task takes for a bad sample.
    """
    start, own_start = _answer_start(worse), _answer_start(turns)
    if start and _is_same_prompt(turns[:own_start], worse[:start]):
        worse = worse[start:]
    elif worse and not start and answer and not _answer_start(answer) and turns[-1] is answer[-1]:
        worse = turns[own_start : -len(answer)] + worse  # The prompt may end with calls and their replies.
    return [said.message for said in worse]


def _is_same_prompt(ours: list[Said], theirs: list[Said]) -> bool:
    """The rejected conversation need not repeat the system turn."""

    def shown(turns: list[Said]) -> list[object]:
        return [
            (said.message.role, said.message.text.strip(), said.message.calls, said.slots, said.videos)
            for said in turns
        ]

    return shown(theirs) in (shown(ours), shown([said for said in ours if said.message.role != "system"]))


def _untrained(said: Said) -> Said:
    return replace(said, message=replace(said.message, loss=False)) if said.message.role == "assistant" else said

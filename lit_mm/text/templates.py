"""Chat templates: the built-in ones, and what has to be found out about any other before it can be used."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from jinja2 import TemplateError, TemplateSyntaxError

from lit_mm.errors import BadSample, ConfigError, unknown
from lit_mm.samples import ToolCall
from lit_mm.sources.textfiles import read_text

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase


class Slot(Enum):
    VIDEO = "video"


Content = str | Slot | None
"""A piece of text, None for an image, or the slot of a clip."""
Item = TypeVar("Item", covariant=True)


class Said(NamedTuple, Generic[Item]):
    """A `Turn` whose parts have become text. The encoder gets it as pieces of text, and a template as `Content`."""

    role: str
    content: Sequence[Item]
    loss: bool = True
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str = ""
    tool_name: str = ""


# The texts of the example chats from which a template's ways are learnt.
QUESTION, ANSWER, _INSTRUCTION, REASONING, REPLY = "\ue000", "\ue001", "\ue002", "lit_mm_thought", "lit_mm_reply"
ARGUMENT, _DESCRIPTION = "lit_mm_argument", "lit_mm_description"
ASKED, ANSWERED = Said[Content]("user", [QUESTION]), Said[Content]("assistant", [ANSWER])
CALLING = Said[Content]("assistant", [], calls=[ToolCall("look", json.dumps({"at": ARGUMENT}))])
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}, "required": ["at"]}
_TOOL = {"type": "function", "function": {"name": "look", "description": _DESCRIPTION, "parameters": _PARAMETERS}}

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FEATURES = {
    "tools": "a list of tools",
    "calls": "tool calls",
    "parallel_calls": "several calls in one turn",
    "words_with_calls": "words and a call in one turn",
    "replies": "tools' replies",
    "reasoning": "reasoning",
}

# Turns tools, calls, replies and reasoning into the text of plain turns, with the tags that Hermes and Qwen use.
_TOOLS_AS_TEXT = (
    "{% if tools or messages | selectattr('tool_calls') | list or messages | selectattr('reasoning_content') | list"
    " or messages | selectattr('role', 'eq', 'tool') | list %}"
    "{% set chat = namespace(turns=[], text='') %}"
    "{% if tools %}{% set chat.text = 'You may call these tools:\n<tools>\n' %}"
    "{% for tool in tools %}{% set chat.text = chat.text + tool | tojson + '\n' %}{% endfor %}"
    "{% set chat.turns = [{'role': 'system', 'content': chat.text + '</tools>'}] %}{% endif %}"
    "{% for m in messages %}{% set chat.text = m.content or '' %}"
    "{% for call in m.tool_calls or [] %}{% set f = call.function or call %}"
    "{% set chat.text = chat.text + ('\n' if chat.text else '') + '<tool_call>\n{\"name\": ' + f.name | tojson"
    " + ', \"arguments\": ' + (f.arguments if f.arguments is string else f.arguments | tojson) + '}\n</tool_call>' %}"
    "{% endfor %}"
    "{% if m.reasoning_content %}"
    "{% set chat.text = '<think>\n' + m.reasoning_content | trim + '\n</think>\n\n' + chat.text %}{% endif %}"
    "{% if m.role == 'tool' %}{% set chat.text = '<tool_response>\n' + chat.text + '\n</tool_response>' %}{% endif %}"
    "{% set role = 'user' if m.role == 'tool' else m.role %}"
    "{% if chat.turns and chat.turns[-1].role == role %}{% set earlier = chat.turns[-1].content %}"
    "{% set chat.text = chat.text + '\n\n' + earlier if role == 'system' else earlier + '\n' + chat.text %}"
    "{% set chat.turns = chat.turns[:-1] %}{% endif %}"
    "{% set chat.turns = chat.turns + [{'role': role, 'content': chat.text}] %}"
    "{% endfor %}{% set messages = chat.turns %}{% endif %}"
)
_SYSTEM = (
    "{% set own = messages[0].role == 'system' %}"
    "{% set system = messages[0].content if own else '' %}{% set turns = messages[1:] if own else messages %}"
)
_BOS = "{{ bos_token or '' }}"
_INSTRUCT = (
    _SYSTEM + _BOS + "{% for m in turns %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + (OPENING if loop.first and own else '') + m.content + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
)
_CHATS = {
    "vicuna_v1.1": (
        _SYSTEM + '{{ system if own else "A chat between a curious user and an artificial intelligence assistant. '
        "The assistant gives helpful, detailed, and polite answers to the user's questions.\" }}{{ ' ' }}"
        "{% for m in turns %}{% if m.role == 'user' %}{{ 'USER: ' + m.content + ' ASSISTANT:' }}"
        "{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"
    ),
    "llama2": _INSTRUCT.replace("OPENING", "'<<SYS>>\n' + system + '\n<</SYS>>\n\n'"),
    "mistral": _INSTRUCT.replace("OPENING", "system + '\n\n'"),
    "llama3": (
        _BOS + "{% for m in messages %}"
        "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content + '<|eot_id|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"
    ),
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    ),
}
BUILT_IN = {
    "plain": "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else '\n') }}{% endfor %}",
    **{name: _TOOLS_AS_TEXT + source for name, source in _CHATS.items()},
}


def template_source(template: str) -> str:
    """The Jinja text of a built-in name, a file, or Jinja text itself."""
    if template in BUILT_IN:
        return BUILT_IN[template]
    if "{%" in template or "{{" in template:
        return template
    if Path(template).expanduser().is_file():
        return read_text(str(Path(template).expanduser()))
    raise ConfigError(f"{unknown('template', template, BUILT_IN)} The path of a Jinja file works too.")


def texts_in(content: Sequence[Content]) -> list[str]:
    return [item for item in content if isinstance(item, str)]


class ChatTemplate:
    """Renders turns with any Hugging Face chat template, whether or not it knows of images or system turns."""

    def __init__(
        self,
        source: str,
        tokenizer: "PreTrainedTokenizerBase",
        image_token: str,
        name: str = "the chat template",
        video_token: str | None = None,
    ) -> None:
        self.video_token = video_token
        self.source, self.tokenizer, self.image_token, self.name = source, tokenizer, image_token, name
        self._plain_source = source.removeprefix(_TOOLS_AS_TEXT)
        """Without the step of a built-in template that changes nothing in a plain chat, and would only take time."""
        exchange = [Said("user", [None, QUESTION]), ANSWERED]
        self.has_system = True
        self.typed = True
        """Whether the template takes a list of typed parts, and so places images itself."""
        typed = self.probe(exchange)
        self.typed = all(typed.count(mark) == 1 for mark in (image_token, QUESTION, ANSWER))
        try:
            text = self.render(exchange)
        except BadSample as error:
            raise ConfigError(f"{self._unusable(error)} Set `template` to another, such as chatml.") from None
        if text.count(QUESTION) != 1 or text.count(ANSWER) != 1:
            raise ConfigError(f"{name} does not write each turn's text exactly once. Set `template`.")
        self.ending = text.partition(ANSWER)[2].strip()
        """What the template writes after the last answer."""
        self.has_system = _INSTRUCTION in self.probe([Said("system", [_INSTRUCTION]), *exchange])

    def _unusable(self, error: BadSample) -> str:
        for token in ("bos_token", "eos_token"):
            if getattr(self.tokenizer, token) is None and self._works_with(token):
                return f"{self.name} needs a `{token}`, and the tokenizer has none."
        return f"even for one question and its answer, {error}"

    def _works_with(self, token: str) -> bool:
        messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
        return bool(self._try(messages, **{token: "?"}))

    def require(self, features: Collection[str]) -> None:
        """Refuse data that holds something which the template would drop. `features` may name other things too."""
        if lacking := [words for name, words in _FEATURES.items() if name in features and name not in self._shown]:
            raise ConfigError(
                f"{self.name} cannot show what the data holds: {', '.join(lacking)}. "
                "Set `template` to one that can, such as chatml."
            )

    @cached_property
    def places_videos(self) -> bool:
        """Whether it writes the video token for a video part. If not, a clip goes in as the image token, in text."""
        if not (self.typed and self.video_token):
            return False
        asked, answered = self._messages([ASKED, ANSWERED])
        text = self._try([{**asked, "content": [{"type": "video"}, *asked["content"]]}, answered])
        return text.count(self.video_token) == 1

    @cached_property
    def _shown(self) -> set[str]:
        second = ToolCall("look", json.dumps({"at": REPLY}))
        reply = [ASKED, CALLING, Said("tool", [REPLY]), ANSWERED]
        examples = {
            "tools": (self.probe([ASKED, ANSWERED], [json.dumps(_TOOL)]), _DESCRIPTION),
            "calls": (self.probe([ASKED, CALLING]), ARGUMENT),
            "parallel_calls": (self.probe([ASKED, CALLING._replace(calls=[*CALLING.calls, second])]), REPLY),
            "words_with_calls": (self.probe([ASKED, CALLING._replace(content=[ANSWER])]), ANSWER),
            "replies": (self.probe(reply), REPLY),
            "reasoning": (self.probe([ASKED, ANSWERED._replace(reasoning=REASONING)]), REASONING),
        }
        return {name for name, (text, expected) in examples.items() if expected in text}

    @cached_property
    def openings(self) -> tuple[str, str]:
        """What stands between a question and its answer: as the template writes it, and as a model is to be prompted.

        They differ where a generation prompt has more than a finished chat, as Gemma 4's empty thought. A thought
        that it leaves open is closed, since the answer has none. Some templates do that themselves in a finished chat.
        """
        written = self.probe([ASKED, ANSWERED]).partition(QUESTION)[2].partition(ANSWER)[0].rstrip(" ")
        prompted = self.probe([ASKED], prompting=True).partition(QUESTION)[2].rstrip(" ")
        if written.startswith(prompted) or "</think>" in written:
            return written, written
        return written, prompted + "</think>" * prompted.rstrip().endswith("<think>")

    @cached_property
    def reasoning_end(self) -> str:
        """What the template writes between reasoning and the words that follow it, or else its tag before a call."""
        before_words, before_call = (
            self.probe([ASKED, turn._replace(reasoning=REASONING)]).partition(REASONING)[2]
            for turn in (ANSWERED, CALLING)
        )
        return (before_words.partition(ANSWER)[0] or "".join(before_call.partition(">")[:2])).strip()

    @cached_property
    def _reasoning_key(self) -> str:
        asked, answered = self._messages([ASKED, ANSWERED])
        read = (key for key in _REASONING_KEYS if REASONING in self._try([asked, {**answered, key: REASONING}]))
        return next(read, _REASONING_KEYS[0])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """JSON text keeps the dataset's spelling, but most templates need a mapping or would quote the text."""
        asked, answered = self._messages([ASKED, Said("assistant", [])])
        text, mapping = (
            self._try([asked, {**answered, "tool_calls": [_call("call00000", "look", arguments)]}])
            for arguments in (CALLING.calls[0].arguments, {"at": ARGUMENT})
        )
        return text == mapping or ARGUMENT not in mapping

    def probe(self, turns: Sequence[Said[Content]], tools: Sequence[str] = (), prompting: bool = False) -> str:
        """The text of an example chat, or none if the template refuses it."""
        try:
            return self.render(turns, tools, prompting)
        except BadSample:
            return ""

    def _try(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self._apply(self.source, messages, **options)
        except BadSample:
            return ""

    def render(self, turns: Sequence[Said[Content]], tools: Sequence[str] = (), prompting: bool = False) -> str:
        if turns[0].role == "system" and not self.has_system:
            turns = [Said("user", [f"{turns[0].content[0]}\n\n", *turns[1].content]), *turns[2:]]
        listed = [_parsed(tool, "a tool's description") for tool in tools] or None
        plain = not (tools or any(turn.calls or turn.reasoning or turn.role == "tool" for turn in turns))
        source = self._plain_source if plain else self.source
        return self._apply(source, self._messages(turns), tools=listed, add_generation_prompt=prompting)

    def _apply(self, source: str, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            text = self.tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        except TemplateSyntaxError as error:
            raise ConfigError(f"{self.name} is not valid Jinja: line {error.lineno}: {error}") from None
        except (TemplateError, TypeError, AttributeError, ValueError) as error:
            raise BadSample(f"{self.name} refuses the conversation: {error}") from None
        return str(text)

    def _messages(self, turns: Sequence[Said[Content]]) -> list[dict[str, Any]]:
        return [self._message(turn) for turn in _paired(turns)]

    def _message(self, turn: Said[Content]) -> dict[str, Any]:
        message = {"role": turn.role, "content": self._content(turn)}
        if turn.reasoning:
            message[self._reasoning_key] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [_call(call.id, call.name, self._arguments(call)) for call in turn.calls]
        if turn.call_id:
            message["tool_call_id"] = turn.call_id
        if turn.tool_name:
            message["name"] = turn.tool_name
        return message

    def _arguments(self, call: ToolCall) -> Any:
        return call.arguments if self._takes_arguments_as_text else _parsed(call.arguments, "a call's arguments")

    def _content(self, turn: Said[Content]) -> Any:
        content = turn.content
        # Also templates that take typed parts expect a reply, and the lack of words beside a call, as a string.
        only_text = all(isinstance(item, str) for item in content)
        as_string = only_text if turn.role == "tool" else turn.role == "assistant" and not any(content)
        if self.typed and not as_string:
            return list(map(self._part, content)) or [{"type": "text", "text": ""}]
        text = ""
        for item in content:
            if (
                text
                and not text.endswith("\n")
                and (not isinstance(item, str) or (text.endswith(self.image_token) and item[:1] != "\n"))
            ):
                text += "\n"
            text += item if isinstance(item, str) else self.image_token
        return text

    def _part(self, item: Content) -> dict[str, str]:
        if item is Slot.VIDEO:
            return {"type": "video"} if self.places_videos else {"type": "text", "text": self.image_token}
        return {"type": "image"} if item is None else {"type": "text", "text": item}


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadSample(f"{what} cannot be read as JSON: {error}.") from None


def _call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _paired(turns: Sequence[Said[Content]]) -> Iterator[Said[Content]]:
    """The turns with an id on each call, and its call's id and name on each reply, as some templates need them.

    A reply that names no call answers the first that is still open. Mistral's ids must have nine letters or digits.
    """
    waiting: list[ToolCall] = []
    count = 0
    for turn in turns:
        if turn.calls:
            waiting = [replace(call, id=call.id or f"call{n:05}") for n, call in enumerate(turn.calls, count)]
            count += len(waiting)
            turn = turn._replace(calls=tuple(waiting))
        elif turn.role == "tool" and waiting:
            named = [c for c in waiting if c.id == turn.call_id] or [c for c in waiting if c.name == turn.tool_name]
            call = (named or waiting)[0]
            waiting.remove(call)
            turn = turn._replace(call_id=turn.call_id or call.id, tool_name=turn.tool_name or call.name)
        yield turn

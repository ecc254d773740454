"""Lists of tools and calls to them, in one form whichever API they were written for."""

import json
from typing import Any

from lit_mm.errors import DataError
from lit_mm.samples import ToolCall
from lit_mm.sources.diagnostics.accounting import use_whole
from lit_mm.sources.parsing.records import Record, as_list, as_text, parsed_text

_ARGUMENTS = "arguments", "args", "input", "parameters"


def json_text(value: Any, padded: bool) -> str:
    """`padded` says that the value comes from Parquet, which gives each object the keys of all others, as nulls."""
    try:
        return json.dumps(_without_nulls(value) if padded else value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise DataError(f"{str(value)[:60]!r} cannot be written as JSON.") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def read_tools(record: Record, padded: bool) -> tuple[str, ...]:
    """The JSON text of each tool, in OpenAI's form."""
    tools = []
    for role in ("tools", "functions"):
        for entry in as_list(_parsed(record.whole(role), padded)):
            functions = [_as_function(item) for item in _declared(_parsed(entry, False))]
            if None in functions:
                cause = f"holds {str(entry)[:60]!r}, which is not a function's name and parameters in JSON"
                raise record.refusal(role, cause, "leave the tools out of the prompt")
            tools += [json_text(function, False) for function in functions]
    return tuple(tools)


def _parsed(value: Any, padded: bool) -> Any:
    if not isinstance(value, str):
        return _without_nulls(value) if padded else value
    parsed = parsed_text(value)
    return parsed if parsed is not None or value.strip() in ("", "null") else value


def _declared(entry: Any) -> list[Any]:
    """Gemini puts several functions in one tool."""
    declared = Record(entry).look("function_declarations") if isinstance(entry, dict) and len(entry) == 1 else None
    return as_list(declared) or [entry]


def _as_function(tool: Any) -> dict[str, Any] | None:
    if not isinstance(tool, dict) or tool.get("type", "function") not in ("function", "custom"):
        return None
    nested = "function" in tool
    function = _parsed(tool["function"], False) if nested else {k: v for k, v in tool.items() if k != "type"}
    if not isinstance(function, dict) or not function.get("name"):
        return None
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = _parsed(function["parameters"], False)
    outer = tool if nested and "type" in tool else {"type": "function"}
    return {**outer, "function": function}


def read_calls(holder: Record, role: str, padded: bool) -> list[ToolCall]:
    """The call or calls under `role`, as objects or as JSON text."""
    padded = padded and not isinstance(holder.look(role), str)
    calls = []
    for item in as_list(holder.opened(role)):
        call = use_whole(parsed_text(item)) if isinstance(item, str) else item
        if not isinstance(call, dict):
            raise DataError(f"a tool call must be JSON with `name` and `arguments`, not {str(item)[:60]!r}.")
        if any(value is not None for value in call.values()):
            calls.append(read_call(Record(call), padded and not isinstance(item, str)))
    return calls


def read_call(call: Record, padded: bool) -> ToolCall:
    call.get("type")
    call.get("index")
    function = call if call.look("function") is None else Record(call.opened("function"))
    if not (name := as_text(function.get("name", "tool_name"), "tool's name").strip()):
        raise DataError("a tool call has no `name`.")
    call_id = as_text(call.get("call_id", "tool_call_id", "tool_use_id", "id"), "call's id")
    return ToolCall(name, _arguments(name, function.whole(*_ARGUMENTS), padded), call_id)


def _arguments(name: str, value: Any, padded: bool) -> str:
    """Text that is JSON already stays as it was written, since a model's template shows it so."""
    if value is None:
        return "{}"
    parsed = value
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            parsed = parsed_text(value)
        else:
            if isinstance(parsed, dict):
                return str(value)
            parsed = parsed_text(parsed) if isinstance(parsed, str) else None  # Encoded twice.
    if not isinstance(parsed, dict):
        raise DataError(f"the arguments of the call to {name!r} must be a JSON object, not {str(value)[:60]!r}.")
    return json_text(parsed, padded and not isinstance(value, str))

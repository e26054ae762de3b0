"""Tool definitions and tool calls, in OpenAI's form, which is what a server gives a template."""

from typing import Any

from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import ContentPart, ToolCall
from speccache_prompts.rows.flags import loss_flag
from speccache_prompts.rows.keys import Keys
from speccache_prompts.rows.values import as_list, decoded, is_blank, kind_of, to_json

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_CALL_TYPES = (None, "function", "function_call", "tool_call", "tool_use")


def parse_tools(given: Any) -> list[dict[str, Any]] | None:
    given = None if is_blank(given) else decoded(given, "the 'tools' column")
    tools = [] if is_blank(given) else [_tool(decoded(t, "a tool")) for t in as_list(given)]
    to_json(tools)
    return tools or None


def _tool(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool has no function name")
    if function is tool and tool.get("type") in (None, "function", "custom"):
        function = {key: value for key, value in tool.items() if key != "type"}
        tool = {"type": "function"}
    if tool.get("type", "function") != "function":
        raise BadRow("a tool's 'type' is not 'function'", repr(tool["type"]))
    if any(tool.get(key) for key in _SCHEMA_KEYS):
        raise BadRow("a tool has its parameters beside 'function'; move them into it")
    tool = {**tool, "function": _function(function)}
    return tool if "type" in tool else {"type": "function", **tool}


def _function(given: dict[str, Any]) -> dict[str, Any]:
    """Keeps the order of the keys, since many templates print the whole object."""
    if not isinstance(given.get("description"), str | None):
        raise BadRow("a tool's 'description' is not text")
    schema = Keys(given).take_agreed(*(key.lower() for key in _SCHEMA_KEYS))
    schema = decoded(schema, "a tool's parameters") if schema != "" else None
    if not isinstance(schema, dict | None) and schema != []:
        raise BadRow("a tool's parameters are no object", f"they are {kind_of(schema)}")
    function = {}
    for key, value in given.items():
        if key in _SCHEMA_KEYS:
            if value is not None or key == "parameters":
                function["parameters"] = schema
        elif schema is None and isinstance(value, dict) and _may_be_schema(key, value):
            raise BadRow(f"a tool has {key!r} but no 'parameters'; rename it if it holds them")
        elif key != "cache_control":
            function[key] = value
    return function


def _may_be_schema(key: str, value: dict[str, Any]) -> bool:
    is_output = key.lower().startswith(("output", "return", "response"))
    return bool(value) and key != "cache_control" and not is_output


def parse_calls(given: Any, parent: Keys) -> list[ContentPart]:
    """Read one call or a list of them, as objects or as JSON text."""
    items = [decoded(item, "a tool call") for item in as_list(decoded(given, "a tool call"))]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow("a tool call has no function name")
    return [parse_call(parent.child(item)) for item in items]


def parse_call(keys: Keys) -> ContentPart:
    nested = keys.take("function")
    function = keys.child(nested) if isinstance(nested, dict) and nested else keys
    name = function.take("name")
    if not isinstance(name, str) or not name or not isinstance(nested, dict | None):
        raise BadRow("a tool call has no function name")
    if (kind := keys.take("type")) not in _CALL_TYPES:
        raise BadRow("a tool call's 'type' is not 'function'", repr(kind))
    # The Responses API has both, and its results refer to `call_id`.
    call_id = keys.take_id("call_id") or keys.take_id("id")
    keys.ignore("id", "index")
    supervised = loss_flag(keys)
    arguments = function.take_agreed(*_ARGUMENT_KEYS)
    if arguments is None and (function.unread() or keys.filled(*_ARGUMENT_KEYS)):
        raise BadRow("a tool call has no 'arguments'", f"it has {sorted(function.values)}")
    if arguments in (None, ""):
        arguments = {}
    if not isinstance(arguments, dict | str):
        raise BadRow("a tool call's arguments are no object", f"they are {kind_of(arguments)}")
    to_json(arguments)
    return ContentPart("call", call=ToolCall(name, arguments, call_id), supervised=supervised)

"""The effective chat template, rendered as transformers renders it, on a pinned date."""

import datetime
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from speccache import CaptureSettings, UsageError
from speccache.plugin import read_text
from speccache_prompts.errors import BadRow, first_line
from speccache_prompts.tokenizer import Tokenizer

Tools = list[dict[str, Any]] | None
Spans = list[tuple[int, int]]
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MESSAGE_KEY = re.compile(r"""\b(?:message|msg|m)(?:\.get\(['"]|\[['"]|\.)(\w+)""")
_RESERVED_OPTIONS = (
    *("messages", "conversations", "tools", "chat_template", "strftime_now"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class Template:
    source: str
    #: Special tokens and the user's options.
    variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None

    @property
    def uses_date(self) -> bool:
        return "strftime_now" in self.source

    @cached_property
    def message_keys(self) -> frozenset[str]:
        return frozenset(_MESSAGE_KEY.findall(self.source))

    @cached_property
    def words(self) -> frozenset[str]:
        """An option that is not among these cannot be read."""
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def has_generation_tags(self) -> bool:
        return bool(_GENERATION_TAG.search(re.sub(r"(?s)\{#.*?#\}", "", self.source)))

    def render(self, messages: list[dict[str, Any]], tools: Tools, *, prompt: bool) -> str:
        """With `prompt`, the text ends in the generation prompt."""
        return self._render(messages, tools, add_generation_prompt=prompt)[0]

    def render_tagged(self, messages: list[dict[str, Any]], tools: Tools) -> tuple[str, Spans]:
        """Return the finished conversation, and the characters within generation tags."""
        return self._render(messages, tools, return_assistant_tokens_mask=self.has_generation_tags)

    def _render(
        self, messages: list[dict[str, Any]], tools: Tools, **flags: bool
    ) -> tuple[str, Spans]:
        try:
            texts, spans = _renderer()(
                [messages], tools, chat_template=self._pinned_source, **flags, **self.variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRow("the chat template refuses the conversation", first_line(error)) from None
        return texts[0], spans[0] if spans else []

    @cached_property
    def _pinned_source(self) -> str:
        """Prepend a macro that fixes the date, since a template cannot be passed a function."""
        if self.date is None or not self.uses_date:
            return self.source
        used = set(re.findall(r"%[-_^]?[a-zA-Z]", self.source + json.dumps(dict(self.variables))))
        filled = "".join(
            f" | replace({json.dumps(code)}, {json.dumps(self.date.strftime(code))})"
            for code in sorted(used)
        )
        return (
            "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}"
            f"{{{{ piece{filled} }}}}"
            "{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n" + self.source
        )


def _renderer() -> Any:
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def option_error(name: str, value: Any) -> str:
    """Say why a template cannot be given this variable, if it cannot."""
    if name in _RESERVED_OPTIONS:
        return "is set by speccache itself, row by row. Remove it"
    if isinstance(value, str) and value:
        off = value.lower() in ("no", "off", "0", "none") and name == "thinking"
        if off or value.lower() == "false" or name.startswith("enable_"):
            return (
                f"is the text {value!r}, which a template takes for true. Write false or true, "
                "in lower case and without quotes"
            )
    return ""


def load_templates(settings: CaptureSettings, tokenizer: Tokenizer | None) -> dict[str, Template]:
    """Return the templates by name: `default`, and `tool_use` where a tokenizer has one."""
    for name, value in settings.template_options.items():
        if error := option_error(name, value):
            raise UsageError(f"The template option {name!r} {error}.")
    if tokenizer is None:
        return {}
    origin = settings.chat_template or f"The chat template of {settings.model}"
    found = (
        _read(settings.chat_template)
        if settings.chat_template
        else tokenizer.pretrained.chat_template
    )
    sources = found if isinstance(found, dict) else {"default": found}
    variables = {**tokenizer.special_tokens, **settings.template_options}
    templates = {
        name: Template(sources[name], variables)
        for name in ("default", "tool_use")
        if sources.get(name)
    }
    for template in templates.values():
        _check_syntax(template, origin)
    return templates


def templates_sha256(templates: Mapping[str, Template]) -> str | None:
    sources = "\0".join(template.source for template in templates.values())
    return hashlib.sha256(sources.encode()).hexdigest() if templates else None


def _read(path: str) -> str | dict[str, str]:
    text = read_text(path, what="chat template")
    if re.match(r'\s*\{\s*"', text):  # A tokenizer_config.json or a chat_template.json.
        try:
            held = json.loads(text)["chat_template"]
            named = {t["name"]: t["template"] for t in held} if isinstance(held, list) else held
            if isinstance(named, str) or all(isinstance(t, str) for t in dict(named).values()):
                return named if isinstance(named, str) else dict(named)
            text = ""
        except (ValueError, KeyError, TypeError):
            text = ""
    if "messages" not in text:
        raise UsageError(
            f"--chat-template {path} holds no chat template. Give a Jinja file that renders "
            "`messages`, or a JSON file with a 'chat_template' key."
        )
    return text


def _check_syntax(template: Template, origin: str) -> None:
    import jinja2

    try:
        _renderer()([], chat_template=template.source)
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"{origin}, line {error.lineno}: not valid Jinja ({error.message}). Give a corrected "
            "template with --chat-template."
        ) from None

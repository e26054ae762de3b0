"""The builder for a row: its template, under the run's options and the row's own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from speccache import CaptureSettings, UsageError
from speccache_prompts.chat.dialect import Dialect
from speccache_prompts.chat.samples import SampleBuilder
from speccache_prompts.chat.template import Template, option_fault
from speccache_prompts.encoder import Encoder
from speccache_prompts.faults import BadRow
from speccache_prompts.rows.keys import is_blank
from speccache_prompts.rows.messages import to_json
from speccache_prompts.rows.shapes import Conversation

# Every row may have options of its own.
_MAX_KEPT = 64


class Builders:
    def __init__(
        self, settings: CaptureSettings, encoder: Encoder, templates: Mapping[str, Template]
    ) -> None:
        self._settings = settings
        self._encoder = encoder
        self._templates = templates
        self._kept: dict[tuple[str, str], tuple[SampleBuilder, tuple[str, ...]]] = {}

    def of(self, row: Conversation) -> tuple[SampleBuilder, tuple[str, ...]]:
        """Return the builder, and the warnings about its template."""
        name = self._template_name(row)
        template = self._templates[name]
        options = self._options(row, template)
        key = (name, to_json(options) if options else "")
        if key not in self._kept:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            settings, dialect = self._settings, self._dialect(template, options)
            builder = SampleBuilder(
                dialect,
                self._encoder,
                max_length=settings.max_length,
                mask_reasoning=settings.mask_reasoning,
                last_turn_only=settings.last_turn_only,
            )
            self._kept[key] = builder, tuple(dialect.warnings())
        return self._kept[key]

    def unread_options(self, row: Conversation) -> list[str]:
        template = self._templates[self._template_name(row)]
        return [n for n, v in row.options.items() if not (template.reads(n) or is_blank(v))]

    def _template_name(self, row: Conversation) -> str:
        name = "tool_use" if row.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UsageError(
                f"The tokenizer of {self._settings.model} ships no chat template, and the data "
                "holds conversations. Give the model's template with --chat-template FILE."
            )
        return name

    def _options(self, row: Conversation, template: Template) -> dict[str, Any]:
        options = {name: value for name, value in row.options.items() if template.reads(name)}
        for name, value in options.items():
            if fault := option_fault(name, value):
                raise BadRow(f"the row's template option {name!r} {fault}")
            if self._settings.template_options.get(name, value) != value:
                raise BadRow(
                    f"the row sets the template option {name!r} to another value than "
                    "--template-option does; remove one of the two"
                )
        return options

    def _dialect(self, template: Template, options: dict[str, Any]) -> Dialect:
        if not options:
            return Dialect(template, self._encoder)
        try:
            variables = {**template.variables, **options}
            return Dialect(replace(template, variables=variables), self._encoder)
        except UsageError as error:
            raise BadRow("the chat template fails with the row's options", str(error)) from None

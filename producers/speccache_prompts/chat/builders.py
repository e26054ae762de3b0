"""Chooses a row's template and options, and caches a SampleBuilder for each combination."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from speccache import CaptureSettings, UsageError
from speccache_prompts.chat.profile import TemplateProfile
from speccache_prompts.chat.samples import SampleBuilder
from speccache_prompts.chat.template import Template, option_error
from speccache_prompts.encoder import Encoder
from speccache_prompts.errors import BadRow
from speccache_prompts.rows.conversation import Conversation
from speccache_prompts.rows.dialects.openai import SWITCH_KEYS
from speccache_prompts.rows.values import to_json

# Every row may have options of its own.
_MAX_KEPT = 64


class SampleBuilders:
    def __init__(
        self, settings: CaptureSettings, encoder: Encoder, templates: Mapping[str, Template]
    ) -> None:
        self._settings = settings
        self._encoder = encoder
        self._templates = templates
        self._kept: dict[tuple[str, str], SampleBuilder] = {}

    def of(self, row: Conversation) -> SampleBuilder:
        name = "tool_use" if row.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise UsageError(
                f"The tokenizer of {self._settings.model} ships no chat template, and the data "
                "holds conversations. Give the model's template with --chat-template FILE."
            )
        template = self._templates[name]
        for unread in sorted(row.unread):
            if unread not in SWITCH_KEYS and unread in template.message_keys:
                raise BadRow(
                    f"the chat template reads a message's {unread!r}, which is not supported; "
                    "move it into 'content', or remove it"
                )
        options = self._options(row, template)
        key = (name, to_json(options) if options else "")
        if key not in self._kept:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            profile = self._profile(template, options)
            self._kept[key] = SampleBuilder(profile, self._encoder, self._settings)
        return self._kept[key]

    def _options(self, row: Conversation, template: Template) -> dict[str, Any]:
        options = {name: value for name, value in row.options.items() if name in template.words}
        for name, value in options.items():
            if error := option_error(name, value):
                raise BadRow(f"the row's template option {name!r} {error}")
            if self._settings.template_options.get(name, value) != value:
                raise BadRow(
                    f"the row sets the template option {name!r} to another value than "
                    "--template-option does; remove one of the two"
                )
        return options

    def _profile(self, template: Template, options: dict[str, Any]) -> TemplateProfile:
        if not options:
            return TemplateProfile(template, self._encoder)
        try:
            variables = {**template.variables, **options}
            return TemplateProfile(replace(template, variables=variables), self._encoder)
        except UsageError as error:
            raise BadRow("the chat template fails with the row's options", str(error)) from None

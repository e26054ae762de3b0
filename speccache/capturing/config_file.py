"""Reading `--config`: a YAML file with the same settings as the flags."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from speccache.capturing.settings import CaptureSettings, Settings, unknown_key
from speccache.errors import UsageError
from speccache.text import read_text

# Values of these settings go to other programs, so nothing but their spelling gives their type.
_FREE_FORM = ("template_options", "engine_options")
_MAX_VALUES = 100_000
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?(0|[1-9][0-9]*)?(\.[0-9]+([eE][-+]?[0-9]+)?|(?<=[0-9])[eE][-+]?[0-9]+)")
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|seq|map|int|float|bool|null)")


class _YamlParser(yaml.composer.Composer, yaml.CBaseLoader):
    """libyaml's parser, which unlike PyYAML's own takes tabs wherever YAML allows them.

    The nodes are built in Python, where deep nesting raises instead of overflowing the C stack.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)


def over_config(path: str | Path | None, given: Mapping[str, Any]) -> CaptureSettings:
    """Return the settings of the config file, if there is one, with `given` laid over them."""
    values = {} if path is None else load_config(path)
    for name, value in given.items():
        is_joined = name in _FREE_FORM and name in values and isinstance(value, dict)
        values[name] = values[name] | value if is_joined else value
    return CaptureSettings.parse(values)


def load_config(path: str | Path, kind: type[Settings] = CaptureSettings) -> dict[str, Any]:
    """Return the file's settings under the names of `kind`, checked and typed.

    A value is read as its flag would read it, not by YAML's guess: `seed: 010` is ten and
    `revision: 1e10` is text. A setting with no value is left out.
    """
    text = read_text(path, what="config file")
    try:
        documents = [
            node
            for node in yaml.compose_all(text, Loader=_YamlParser)
            if not (isinstance(node, yaml.ScalarNode) and node.value == "")
        ]
        reader = _ConfigReader(str(path), kind)
        if len(documents) > 1:
            raise reader.error_at(documents[1], "a second YAML document starts here. Keep one.")
        return reader.settings(documents[0]) if documents else {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = error.context
        if error.context_mark and error.context_mark.line + 1 != line:
            context = f"{context} from line {error.context_mark.line + 1}"
        cause = ", ".join(part for part in (context, error.problem) if part)
        raise UsageError(
            f"{path}, line {line}: not valid YAML: {cause}. Write 'key: value' lines, indent "
            "with spaces, not tabs, and put a value with : * [ % or \\ in single quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise UsageError(
            f"{path}, line {line}: control character U+{error.character:04X}. Remove it."
        ) from None
    except RecursionError:
        raise UsageError(
            f"{path} nests too deeply, or an alias holds itself. Flatten it."
        ) from None


class _ConfigReader:
    """Turns YAML nodes, which know their lines and their spelling, into settings."""

    def __init__(self, path: str, kind: type[Settings]) -> None:
        self._path = path
        self._kind = kind
        self._num_values = 0

    def error_at(self, node: yaml.Node, cause: str) -> UsageError:
        return UsageError(f"{self._path}, line {node.start_mark.line + 1}: {cause}")

    def settings(self, root: yaml.Node) -> dict[str, Any]:
        if not isinstance(root, yaml.MappingNode):
            raise self.error_at(root, "a config is 'key: value' lines, such as 'max-length: 4096'.")
        values, fields = {}, self._kind.model_fields
        required = {name: "-" for name, field in fields.items() if field.is_required()}
        for name, (key, node) in self._entries(root, as_flags=True).items():
            if name not in fields:
                raise self.error_at(key, unknown_key(key.value, list(fields)))
            value = self._value(node, guess_types=name in _FREE_FORM)
            if value is None:
                continue
            try:
                values[name] = getattr(self._kind.parse({**required, name: value}), name)
            except UsageError as error:
                raise self.error_at(key, str(error).removeprefix("--")) from None
        return values

    def _entries(
        self, mapping: yaml.MappingNode, *, as_flags: bool = False
    ) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, node in mapping.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                raise self.error_at(key, "a key must be a plain name. Write the keys out.")
            if not key.style and (key.value != key.value.strip() or ":" in key.value):
                raise self.error_at(
                    key, f"{key.value!r} is no name. Indent, and follow ':', with plain spaces."
                )
            name = key.value.lstrip("-").replace("-", "_") if as_flags else key.value
            if name in entries:
                first = entries[name][0].start_mark.line + 1
                raise self.error_at(key, f"{key.value!r} is already set on line {first}. Keep one.")
            entries[name] = (key, node)
        return entries

    def _value(self, node: yaml.Node, *, guess_types: bool) -> Any:
        self._num_values += 1
        if self._num_values > _MAX_VALUES:
            raise self.error_at(node, f"over {_MAX_VALUES:,} values. Remove the aliases.")
        if not _STANDARD_TAG.fullmatch(node.tag):
            raise self.error_at(node, f"the tag {node.tag} is not supported. Write the value out.")
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, guess_types=guess_types) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            members = {}
            for name, (key, item) in self._entries(node).items():
                # One template takes a null for false, and another for its default.
                if item.start_mark.index == item.end_mark.index:
                    raise self.error_at(key, f"{name!r} has no value. Give one, or remove the key.")
                members[name] = self._value(item, guess_types=guess_types)
            return members
        assert isinstance(node, yaml.ScalarNode)
        text: str = node.value
        is_escaped = node.style == '"' and not guess_types
        if is_escaped and not text.replace("\xa0", " ").isprintable():
            raise self.error_at(
                node, f"{text!r} holds a control character. Put a backslash in single quotes."
            )
        if node.style:
            return text
        if node.end_mark.line > node.start_mark.line:
            raise self.error_at(node, f"{text!r} runs over several lines. Check the indentation.")
        if text.startswith(("\u201c", "\u201d", "\u2018", "\u201e")):
            raise self.error_at(node, f"{text} is in typographic quotes. Use straight ones.")
        text = text.strip()
        if text in _NULLS:
            return None
        return parse_option_value(text) if guess_types else text


def parse_option_value(text: str) -> Any:
    """Type the value of a template or engine option, alike on the command line and in a file.

    As text, "no" would be true to a template. "none" stays text, as in `reasoning_effort=none`.
    JSON gives lists, objects, and in double quotes any text.
    """
    word = text.strip()
    if word and word in _NULLS:
        return None
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    if word.startswith(("[", "{", '"')):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(word)
    return _BOOLEANS.get(word.lower(), text)

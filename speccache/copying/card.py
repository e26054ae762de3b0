"""A dataset card for the Hugging Face Hub, made from a cache's manifest."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

import yaml

from speccache.format.documents import Manifest
from speccache.format.fields import Field
from speccache.reporting import format_bytes
from speccache.storage.locations import is_url

CARD = "README.md"
# The Hub's viewer cannot show a shard.
_METADATA = {"tags": ["speccache", "speculative-decoding", "hidden-states"], "viewer": False}
_ORIGIN = {"model": "Target", "revision": "Target's revision", "data": "Data"}
_SETTINGS = ("engine", "max_length", "generate", "temperature", "top_p", "max_new_tokens")
_TEXT = """\
---
{metadata}---

# A speccache cache

It holds what a target model computed at each token of its samples, for training
speculative-decoding drafts without running the target. Nothing is shifted: row t is what the target
computed at token t, and it predicts token t+1.

```python
import speccache

dataset = speccache.Dataset({location!r})
for batch in speccache.Loader(dataset, batch_size=4):
    ...
```

`speccache copy` makes a verified local copy.

## Contents

{contents}

## Fields

T is a sample's number of tokens. Layer i is the output of decoder layer i, counted from 0.

{fields}

## Licence

The cache holds the tokens of its data{weights}, so their licences may apply to it.
"""


def make_card(manifest: Manifest, location: str) -> str:
    return _TEXT.format(
        metadata=yaml.safe_dump(_METADATA),
        location=location if is_url(location) else "path/to/this/folder",
        contents=_table("Property", _contents(manifest)),
        fields=_table("Field", {_code(f.name): _describe(f) for f in manifest.fields}),
        weights=" and the target's embedding and LM head" if manifest.head else "",
    )


def _contents(manifest: Manifest) -> dict[str, str]:
    plans, totals = manifest.plans, manifest.totals
    rows = {
        title: _codes(name for plan in plans for name in _names(plan.origin.get(key, "")))
        for key, title in _ORIGIN.items()
    }
    if target := manifest.target:
        rows["Architecture"] = (
            f"{_code(target.model_type)}, {target.num_layers} layers of width {target.hidden_size}"
        )
    rows |= {
        "Samples": f"{totals.samples:,}",
        "Tokens": f"{totals.tokens:,}, of which {totals.supervised_tokens:,} are supervised",
        "Size": format_bytes(sum(manifest.sizes().values())),
        "Shards": f"{len(manifest.shards):,}",
        "Codec": _codes(shard.codec for shard in manifest.shards),
        "Lossy codecs that the values went through": _codes(manifest.lossy_codecs()),
        "Digest": _code(manifest.digest),
    }
    for name in _SETTINGS:
        values = (plan.identity.get(name) for plan in plans)
        rows[_code(name)] = _codes(value for value in values if value is not None)
    return {title: text for title, text in rows.items() if text}


def _names(origin: str) -> Iterator[str]:
    """Leave out the folders of the author's machine, and keep a name like OWNER/MODEL."""
    # A copy of a merged cache joins its captures' names with semicolons.
    for name in filter(None, re.split("[,;] ", origin)):
        is_location = name.startswith(("/", "~", ".")) or "://" in name
        yield PurePosixPath(name).name if is_location else name


def _describe(field: Field) -> str:
    shape = ["T", *([len(field.layers)] if field.layers else []), *field.shape]
    parts = [_code(f"{field.dtype} [{', '.join(map(str, shape))}]")]
    if field.layers:
        parts.append("layers " + ", ".join(map(str, field.layers)))
    parts += [_code(f"{name}={value}") for name, value in field.attributes.items()]
    return "; ".join(parts)


def _table(title: str, rows: Mapping[str, str]) -> str:
    lines = (f"| {name} | {text} |" for name, text in rows.items())
    return "\n".join([f"| {title} | Value |", "|---|---|", *lines])


def _codes(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(_code, values)))


def _code(value: object) -> str:
    """A manifest's text is never markup: nothing in it can end the code span or the cell."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))
    return "`" + re.sub("[`|]", lambda match: f"\\x{ord(match[0]):02x}", text) + "`"

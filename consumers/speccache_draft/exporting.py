"""Writes a trained draft as a folder that an engine serves, with a model card."""

import contextlib
import shlex
import shutil
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from speccache import Reporter, SpeccacheError, UsageError
from speccache.plugin import require_extra
from speccache_draft.algorithms import ATTACHED
from speccache_draft.attached import save_checkpoint
from speccache_draft.engines import ENGINE_NAMES, convert, serving_command
from speccache_draft.folder import RECORD, TrainingRecord, publish, read_record
from speccache_draft.settings import Engine, ExportSettings

#: While it exists, its parent holds an unfinished export, which may be written again.
_STAGING = ".exporting"
_CARD = """\
---
{metadata}---

# {title} draft for {engine}

This is a draft model for speculative decoding, trained with speccache. It fits only this target:

{facts}

Serve it with this command. If you move the folder, change its path in the command.

{command}
"""
_TITLES = {"dspark": "DSpark", "dflash": "DFlash", "eagle3": "EAGLE-3", "external": "Standalone"}


class _Converted(NamedTuple):
    save: Callable[[Path], None]
    draft_tokens: int
    context: int | None


def export(settings: ExportSettings, reporter: Reporter) -> dict[str, Any]:
    """Write `settings.draft` for an engine, and return what `--json` prints."""
    record, out = _complete_record(settings.draft), Path(settings.out)
    if out.exists() and (out.is_file() or (any(out.iterdir()) and not (out / _STAGING).exists())):
        raise UsageError(f"{out} already exists, and is not an empty folder. Give a new OUT.")
    origin, algorithm = record.target_plan.origin, record.settings.algorithm
    if not (target := settings.model or origin.get("model")):
        raise UsageError("The draft's cache names no target. Name it with --model.")
    revision = origin.get("revision") if target == origin.get("model") else None

    converted = _convert(settings.draft, record, settings.to, reporter)
    if record.target is None:
        reporter.warn(
            "The draft does not record its target's type, vocab_size and context, so they were not "
            f"checked. They are read from its cache, if that is at {record.settings.cache[0]}."
        )
    context = record.target and record.target.context_length
    is_shorter = converted.context and context and converted.context < context
    words = serving_command(
        settings.to,
        algorithm,
        target=target,
        revision=revision,
        folder=settings.out,
        draft_tokens=converted.draft_tokens,
        context=converted.context if is_shorter else None,
    )
    report = {
        "path": settings.out,
        "to": settings.to,
        "algorithm": algorithm,
        "target": target,
        "revision": revision,
        "digest": record.digest,
        "step": record.step,
        "draft_tokens": converted.draft_tokens,
        "command": shlex.join(words),
    }
    staging = out / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    converted.save(staging)
    # --model is not checked, so the card names the model that the draft was trained for.
    trained_for = {"target": origin.get("model") or target, "revision": origin.get("revision")}
    (staging / "README.md").write_text(_model_card(report | trained_for), encoding="utf-8")
    # No engine loads a folder that lacks its config.
    publish(staging, last="config.json")
    return report


def _complete_record(draft: str) -> TrainingRecord:
    if (record := read_record(draft)) is None:
        raise UsageError(f"{draft} has no {RECORD}. Give the --out of `speccache train` as DRAFT.")
    if record.target is None:
        with contextlib.suppress(SpeccacheError):
            manifest = record.open_data().first.manifest
            return record.model_copy(update={"target": manifest.target, "head": manifest.head})
    return record


def _convert(folder: str, record: TrainingRecord, engine: Engine, reporter: Reporter) -> _Converted:
    if record.settings.algorithm in ATTACHED:
        draft = ATTACHED[record.settings.algorithm].read(folder)
        config, weights = convert(draft, record, engine, reporter)
        save = partial(save_checkpoint, config=config, weights=weights)
        return _Converted(save, draft.draft_tokens, config["max_position_embeddings"])

    require_extra("capture", "Exporting an external draft")
    from speccache_draft.external import External

    external = External(folder)
    if record.target:
        external.match_padding(record.target.vocab_size)
    return _Converted(external.save, external.draft_tokens, external.context)


def _model_card(report: dict[str, Any]) -> str:
    metadata: dict[str, Any] = {"tags": ["speculative-decoding", report["algorithm"], report["to"]]}
    # Only a model from the hub has a revision, and the hub refuses any other base_model.
    if report["revision"]:
        metadata["base_model"] = report["target"]
    facts = {
        "Target": report["target"],
        "Revision": report["revision"],
        "Cache digest": report["digest"],
        "Training steps": report["step"],
    }
    lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    # No name can end an indented block, as it could end a fenced one.
    return _CARD.format(
        metadata=yaml.safe_dump(metadata),
        title=_TITLES[report["algorithm"]],
        engine=ENGINE_NAMES[report["to"]],
        facts=textwrap.indent("\n".join(lines), "    "),
        command=textwrap.indent(report["command"], "    "),
    )

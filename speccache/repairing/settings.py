"""Recovers a capture's settings from its plan and from the run records in runs/."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speccache.capturing.settings import CaptureSettings
from speccache.errors import UsageError
from speccache.format.documents import PlanSummary
from speccache.repairing.expected_contents import ExpectedContents
from speccache.writing.inheritance import CONVERTED
from speccache.writing.runs import KEPT_SETTINGS, read_runs

#: What a user may give anew. None of these may change the identity.
OVERRIDES = (
    "model",
    "revision",
    "data",
    "chat_template",
    "device",
    "fsdp",
    "ep",
    "stream_layers",
    "url",
    "engine_options",
    "trust_remote_code",
    "stall_timeout",
)
# The members of an identity that are settings of the same name.
_IN_IDENTITY = (
    "split",
    "limit",
    "seed",
    "max_length",
    "ignore_columns",
    "template_options",
    "template_date",
    "mask_reasoning",
    "last_turn_only",
    "min_supervised_tokens",
    "layers",
    "dtype",
    "top_k",
    "topk_kind",
    "topk_rows",
    "temperature",
    "top_p",
    "generate",
    "generate_turns",
    "max_new_tokens",
    "sampling_seed",
    "engine",
)
_PLAIN_WORD = re.compile(r"\w*")


def was_captured(plan: PlanSummary) -> bool:
    """Whether `speccache capture` wrote the plan, and not a conversion or somebody's program."""
    return "engine" in plan.identity and CONVERTED not in plan.identity


def find_settings(expected: ExpectedContents, plan: PlanSummary) -> dict[str, Any]:
    """Return the settings of the plan's latest run, as plain JSON."""
    runs = [run for run in read_runs(expected.store).values() if run.get("plan") == plan.id]
    run: dict[str, Any] = next(
        (run for run in reversed(runs) if isinstance(run.get("settings"), dict)), {}
    )
    found: dict[str, Any] = {
        name: plan.origin.get(name) for name in ("model", "revision", "data", "chat_template")
    }
    if found["data"] and not os.path.exists(found["data"]):  # noqa: PTH110
        found["data"] = found["data"].split(", ")
    found |= {name: run["settings"].get(name) for name in KEPT_SETTINGS if run}
    for name in ("model", "data", "chat_template"):
        found[name] = _from_here(found[name], str(run.get("working_folder", "")))
    found |= {name: plan.identity.get(name) for name in _IN_IDENTITY}
    options = (found.get("engine_options"), plan.identity.get("engine_options"))
    found["engine_options"] = {k: v for o in options if isinstance(o, dict) for k, v in o.items()}
    found["fields"] = [
        field.name
        for field in expected.contents.fields
        if field.name not in ("input_ids", "loss_mask")
    ]
    found["shard_tokens"] = getattr(plan, "shard_tokens", run.get("shard_tokens"))
    entries = (shard.entry for shard in expected.shards.values() if shard.plan == plan.id)
    found["codec"] = str(getattr(next(entries, None) or plan, "codec", "raw"))
    return {name: value for name, value in found.items() if value is not None}


def with_overrides(
    found: Mapping[str, Any], plan: PlanSummary, given: Mapping[str, Any], out: str
) -> CaptureSettings:
    """Apply the user's flags. A cache is untrusted, so it may choose no server and no code."""
    if "remote_code" in plan.identity and not given.get("trust_remote_code"):
        raise UsageError(
            f"The capture ran code that came with the model {found.get('model')}. Read that, "
            "then give --trust-remote-code."
        )
    given_options = given.get("engine_options", {})
    for name, value in found["engine_options"].items():
        if name not in given_options and not _is_plain(value):
            raise UsageError(
                f"The capture had the engine option {name}={value}, which may name code to "
                "fetch. If you trust it, give it with --engine-option."
            )
    for name in {"model", "data", "chat_template"} - given.keys():
        if "://" in str(found.get(name)):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"The capture had {flag} {found[name]}. If you trust it, give that.")
    values = {**found, **given, "engine_options": found["engine_options"] | given_options}
    if "model" in given and "revision" not in given and Path(given["model"]).is_dir():
        values.pop("revision", None)
    if "fsdp" in given and "ep" not in given and given["fsdp"] == 1:
        values.pop("ep", None)
    return CaptureSettings.parse(values | {"out": out})


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float) or bool(_PLAIN_WORD.fullmatch(str(value)))


def _from_here(location: Any, working_folder: str) -> Any:
    """Return a path that was relative to the capture's working folder as it is found from ours."""
    if isinstance(location, list):
        return [_from_here(item, working_folder) for item in location]
    if not isinstance(location, str) or Path(working_folder) == Path.cwd():
        return location
    resolved = str(Path(working_folder, location))
    exists = os.path.exists(resolved) or next(glob.iglob(resolved), None)  # noqa: PTH110, PTH207
    return resolved if exists else location

"""Reports as lines of text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.text import Text

from speccache.checks.cut_answers import cut_answers_text
from speccache.checks.field_sizes import describe_field
from speccache.cli.terminal import printable
from speccache.format.fields import TOPK_FIELDS
from speccache.reading.folder import HOW_TO_FINISH
from speccache.reporting import format_bytes, name_some

_MAX_VALUE_WIDTH = 160
MASK_LEGEND = "Supervised tokens stand between ⟦ and ⟧."


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def table(title: str, rows: Mapping[str, Any]) -> Iterator[str | Text]:
    if rows:
        yield Text(printable(title), style="bold")
    width = max(map(len, rows), default=0)
    for name, value in rows.items():
        yield f"  {name:<{width}}  {as_text(value)}".replace("\n", "\\n")


def settings(title: str, values: Mapping[str, Any]) -> Iterator[str | Text]:
    rows = {
        name: ",".join(map(str, value)) if isinstance(value, list) else value
        for name, value in values.items()
        if value is not False and value not in (None, {}, [])
    }
    return table(title, rows)


def counts(report: Mapping[str, Any]) -> dict[str, str]:
    share = report["supervised_tokens"] / max(1, report["tokens"])
    return {
        "samples": f"{report['samples']:,}",
        "tokens": f"{report['tokens']:,}",
        "supervised": f"{report['supervised_tokens']:,} tokens ({share:.1%})",
        "rejected": f"{report['rejected']:,}",
    }


def field_rows(report: Mapping[str, Any]) -> dict[str, str]:
    rows = {}
    for field in report["fields"]:
        layers = field["layers"] or []
        shape = ", ".join(map(str, ["T", *([len(layers)] if layers else []), *field["shape"]]))
        parts = [f"{field['dtype']} [{shape}]"]
        if layers:
            parts.append("layers " + ",".join(map(str, layers)))
        parts += [f"{name} {value}" for name, value in field["attributes"].items()]
        size = describe_field(field)
        parts.append(f"up to {size}" if field["name"] in TOPK_FIELDS else size)
        rows[field["name"]] = ", ".join(parts)
    return rows


def cache_rows(report: Mapping[str, Any]) -> dict[str, str]:
    rows = counts(report)
    if report["rejected"]:
        rows["rejected"] += ", listed in rejects.jsonl"
    rows |= cut_rows(report) | repeat_rows(report)
    rows["size"] = format_bytes(report["bytes"])
    if report["head_bytes"]:
        rows["size"] += f", of which {format_bytes(report['head_bytes'])} embedding, norm and head"
    codecs = f" ({', '.join(report['codecs'])})" if report["codecs"] else ""
    rows["shards"] = f"{report['shards']:,}{codecs}"
    if lossy := report.get("lossy_codecs"):
        rows["lossy"] = f"hidden states have been through {', '.join(lossy)}"
    return rows | ({"digest": report["digest"]} if report["digest"] else {})


def cut_rows(report: Mapping[str, Any]) -> dict[str, str]:
    cut = report.get("cut_answers")
    return {"cut answers": cut_answers_text(cut)} if cut else {}


def repeat_rows(report: Mapping[str, Any]) -> dict[str, str]:
    if not (repeats := report.get("repeats")):
        return {}
    text = f"{repeats['samples']:,}"
    if not repeats["exact"]:
        text = f"at least {text}; `speccache convert --dry-run` counts all"
    elif repeats.get("dropped"):
        text += ", left out"
    elif repeats["samples"]:
        text += ", which `speccache convert --drop-repeats` leaves out"
    return {"exact repeats": text}


def error_rows(report: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"mean {error['mean']:.2%}, largest {error['max']:.2%}"
        for name, error in report.get("row_errors", {}).items()
    }


def format_name(report: Mapping[str, Any]) -> str:
    version = report["format_version"]
    return f"format version {version}" if version else f"format {report['format']}"


def summary(report: Mapping[str, Any]) -> Iterator[str | Text]:
    if report["complete"]:
        title = f"{report['path']}: complete, {format_name(report)}"
        yield from table(title, cache_rows(report))
    elif (progress := report["progress"]) is None:
        yield f"{report['path']}: incomplete, with the data not yet prepared. {HOW_TO_FINISH}"
        return
    elif "window" in report:
        yield from table("Planned", counts(report))
    else:
        rows = {
            "written": f"{progress['shards']:,} of {report['shards']:,} shards, "
            f"{progress['tokens'] / max(1, report['tokens']):.1%} of the tokens, "
            f"{format_bytes(report['bytes'])} of {format_bytes(report['planned_bytes'])}",
            "missing shards": name_some(progress["missing_shards"]) or "none",
            "to finish": HOW_TO_FINISH,
        }
        yield from table(f"{report['path']}: incomplete", rows | cut_rows(report))
        yield from table("Planned", counts(report))
    yield from table("Fields", field_rows(report))
    yield from table("Relative error of a row, from the codec", error_rows(report))
    yield from table("Origin", report["origin"])
    yield from table("Target", report["target"] or {})
    yield from table(
        "Identity", {name: _shorten(value) for name, value in report["identity"].items()}
    )


def sample(shown: Mapping[str, Any]) -> Iterator[str | Text]:
    rows = {name: shown[name] for name in ("id", "source", "shard", "tokens", "supervised_tokens")}
    yield from table(f"Sample {shown['index']}", rows | shown["attributes"])
    yield from (MASK_LEGEND, "", marked_text(shown["spans"]))


def marked_text(spans: Iterable[Mapping[str, Any]], most: int | None = None) -> Text:
    """Join a sample's text, cutting the middle out of any run longer than `most` characters."""
    marked = Text()
    for span in spans:
        text = span["text"]
        if most is not None and len(text) > most:
            text = f"{text[: most // 2]} … {text[-most // 2 :]}"
        # The marks in a user's own text must not pass for ours.
        text = printable(text).replace("⟦", "\\u27e6").replace("⟧", "\\u27e7")
        if span["supervised"]:
            marked.append(f"⟦{text}⟧", style="green")
        else:
            marked.append(text)
    return marked


def _shorten(value: Any) -> str:
    text = as_text(value)
    return text if len(text) <= _MAX_VALUE_WIDTH else f"{text[:_MAX_VALUE_WIDTH]}… (--json has all)"

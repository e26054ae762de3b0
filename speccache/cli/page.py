"""`inspect --html`: one page with no script, which loads nothing."""

from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from speccache.checks.statistics import OUTLIER
from speccache.cli import views
from speccache.cli.markup import Markup, table, tag
from speccache.errors import UsageError
from speccache.reporting import format_bytes, format_count, name_some

_START = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_MOST_CHARACTERS = 4000
_CHART_WIDTH, _CHART_HEIGHT, _MARGIN = 520, 96, 18

Report = Mapping[str, Any]


def page_file(name: str) -> Path:
    """Refuse, before any work, a file that cannot be written or holds something else."""
    file = Path(name).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise UsageError(f"--html {name}: give a file in a folder that exists, such as cache.html.")
    if file.is_file() and file.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--html {name} exists, and is no page. Give a name that ends in .html.")
    return file


def render(report: Report, statistics: Report) -> str:
    style = Markup(resources.files("speccache.cli").joinpath("page.css").read_text())
    model = report["origin"].get("model")
    totals = {
        "samples": f"{report['samples']:,}",
        "tokens": f"{report['tokens']:,}",
        "supervised": f"{report['supervised_tokens'] / max(1, report['tokens']):.1%}",
        "rejected": f"{report['rejected']:,}",
        "on disk": format_bytes(report["bytes"]),
    }
    if cut := report.get("cut_answers"):
        name = f"of {cut['answers']:,} sampled answers" if cut["sampled"] else "of answers"
        totals[f"{name} cut"] = f"{cut['share']:.1%}"
    notes = [*report.get("warnings", ()), *report.get("problems", ())]
    body = tag(
        "body",
        tag("h1", report["path"]),
        tag("p", " · ".join(filter(None, [model, views.format_name(report), report["digest"]]))),
        (tag("p", note, class_="warning") for note in notes[:20]),
        tag("div", (tag("div", tag("b", n), name) for name, n in totals.items()), class_="totals"),
        tag(
            "main",
            _section("Lengths", _lengths(statistics["lengths"])),
            _section("The teacher's entropy", _entropy(statistics["entropy"])),
            _section("Sources", _sources(statistics["sources"])),
            _section("Rejects", _rejects(statistics["rejects"], report["rejected"])),
            _section("States by layer", _states(statistics["states"], report), "wide"),
            _section("Samples", _samples(statistics["samples"]), "wide"),
            _section("Identity", _identity(report), "wide"),
        ),
    )
    return (
        f"{_START}{tag('title', 'speccache: ', report['path'])}{tag('style', style)}{body}</html>\n"
    )


def _section(title: str, parts: Iterator[str], kind: str = "") -> Markup:
    return tag("section", tag("h2", title), parts, class_=kind)


def _lengths(lengths: Report | None) -> Iterator[str]:
    if lengths is None:
        yield tag("p", "The cache has no sample.")
        return
    yield tag(
        "p",
        "From {least:,} to {most:,} tokens. The median is {median:,}, and 95% have at most "
        "{p95:,}.".format_map(lengths),
    )
    yield _histogram(lengths, "sample", "tokens")


def _entropy(entropy: Report | None) -> Iterator[str]:
    if entropy is None:
        yield tag("p", "It takes supervised rows with top-k, or with a final state and a head.")
        return
    yield tag(
        "p",
        "Mean {mean:.2f} nats in {rows:,} supervised rows. Its best token is the data's in "
        "{agreement:.0%}.".format_map(entropy),
        " Only the stored top-k tokens count, renormalised." if entropy["from"] == "top-k" else "",
    )
    yield _histogram(entropy, "row", "nats")


def _histogram(values: Report, counted: str, unit: str) -> Markup:
    counts, step = values["counts"], values["step"]
    width, base = _CHART_WIDTH / len(counts), _MARGIN + _CHART_HEIGHT
    edges = [_number(position * step) for position in range(len(counts) + 1)]
    parts = [tag("line", x1=0, x2=_CHART_WIDTH, y1=base, y2=base)]
    for position, count in enumerate(counts):
        low, high = edges[position : position + 2]
        # A lone long sample must still show.
        height = max(_CHART_HEIGHT * count / max(counts), 1.5 if count else 0)
        box = {"x": position * width, "y": base - height, "width": width - 2, "height": height}
        hint = tag("title", f"{format_count(count, counted)} from {low} to {high} {unit}")
        parts.append(tag("rect", hint, **{name: f"{size:.1f}" for name, size in box.items()}))
        if position % 5 == 0 and position * width < _CHART_WIDTH - 110:
            parts.append(tag("text", low, x=f"{position * width:.1f}", y=base + 14))
    peak = min(counts.index(max(counts)) * width, _CHART_WIDTH - 110)
    parts.append(tag("text", format_count(max(counts), counted), x=f"{peak:.1f}", y=_MARGIN - 5))
    parts.append(tag("text", f"{edges[-1]} {unit}", x=_CHART_WIDTH, y=base + 14, text_anchor="end"))
    return tag("svg", parts, viewBox=f"0 0 {_CHART_WIDTH} {base + _MARGIN}", role="img")


def _sources(sources: list[Report]) -> Iterator[str]:
    rows = (
        [
            tag("i", "all others" if row["source"] is None else "unnamed")
            if not row["source"]
            else row["source"],
            f"{row['samples']:,}",
            f"{row['tokens']:,}",
            _share(row["supervised"] / max(1, row["tokens"])),
        ]
        for row in sources
    )
    yield table(["source", "samples", "tokens", "supervised"], rows, "numbers")


def _share(share: float) -> Markup:
    bar = tag("span", tag("i", style=f"width:{share:.1%}"), class_="share")
    return tag("span", f"{share:.1%}", bar)


def _rejects(reasons: list[Report], total: int) -> Iterator[str]:
    if not total:
        yield tag("p", "No input was rejected.")
    for row in reasons:
        title = tag("summary", tag("b", f"{row['count']:,}"), f" {row['reason']}")
        yield tag("details", title, tag("pre", "\n".join(row["examples"])))
    if others := total - sum(row["count"] for row in reasons):
        yield tag("p", f"{others:,} for other reasons.")


def _states(states: list[Report], report: Report) -> Iterator[str]:
    if not states:
        yield tag("p", "The cache has no hidden states.")
        return
    errors = views.error_rows(report)
    heads = [
        "column",
        "median norm",
        "1% to 99%",
        "first token",
        "largest value",
        "outlier channels",
    ]
    rows = (
        [
            row["column"],
            _number(row["norm"]["median"]),
            f"{_number(row['norm']['p1'])} to {_number(row['norm']['p99'])}",
            _number(row["first_token_norm"]),
            _number(row["largest_value"]),
            name_some(row["outlier_channels"], 4) or "none",
            *([errors.get(row["column"], "")] if errors else []),
        ]
        for row in states
    )
    yield table([*heads, "codec's error"] if errors else heads, rows, "numbers")
    yield tag(
        "p",
        f"From {states[0]['rows']:,} rows spread over the cache. An outlier channel has over "
        f"{OUTLIER} times the median channel's root mean square.",
    )


def _samples(samples: list[Report]) -> Iterator[str]:
    yield tag("p", "Supervised tokens are ", tag("mark", "marked"), ".")
    for position, sample in enumerate(samples):
        title = tag(
            "summary",
            tag("b", str(sample["index"])),
            " · ",
            tag("bdi", sample["id"]),
            [" · ", tag("bdi", sample["source"])] if sample["source"] else [],
            " · {tokens:,} tokens, {supervised_tokens:,} supervised".format_map(sample),
        )
        spans = [
            tag("mark" if span["supervised"] else "span", _shortened(span["text"]))
            for span in sample["spans"]
        ]
        if more := sample["tokens"] - sample["shown_tokens"]:
            spans.append(tag("i", f" and {more:,} more tokens"))
        yield tag("details", title, tag("pre", spans), **({} if position else {"open": ""}))


def _shortened(text: str) -> list[str]:
    half, left_out = _MOST_CHARACTERS // 2, len(text) - _MOST_CHARACTERS
    if left_out <= 0:
        return [text]
    return [text[:half], tag("i", f" … {left_out:,} characters … "), text[-half:]]


def _identity(report: Report) -> Iterator[str]:
    stored = {k: v for k, v in views.cache_rows(report).items() if k in ("shards", "lossy")}
    parts = (
        stored,
        views.field_rows(report),
        report["origin"],
        report["target"],
        report["identity"],
    )
    rows = (
        [name, tag("span", _shortened(views.as_text(value)))]
        for part in parts
        for name, value in (part or {}).items()
    )
    yield table([], rows, "facts")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

"""Train drafts from a cache in each codec, and measure their acceptance on uncompressed states.

    python benchmarks/codec_drafts.py --data FILE --work FOLDER [--model 135M] [--scale 1]

Each stage keeps its result in --work, so a rerun does only what is missing, and several processes
can share the work. It then reports every run that --work holds, of any model and scale. Exits
with 1 if `compact:draft` misses a target in any of them.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import greedy_capture
import numpy as np
import torch
from drafts import LARGER_TARGET, PROMPTS, TARGET, Result, Study, accept_length

import speccache
from speccache.format.codec import Codec
from speccache.plugin import PromptSource

MODELS = {"135M": TARGET, "360M": LARGER_TARGET}
PRESET, CONTROL = "compact:draft", "compact:aux=100%,last=5%"
LEAST_RATIO, MOST_LOSS = 10, 0.01
HIDDEN = ("aux_hidden", "last_hidden")


@dataclass(frozen=True)
class Point:
    """A codec's runs, beside the runs on the raw cache that have the same seeds."""

    #: The model, the scale and the algorithm.
    study: tuple[str, float, str]
    copy: Result
    lengths: np.ndarray
    raw_lengths: np.ndarray
    #: Each held-out prompt's share of the error of `change`.
    by_prompt: np.ndarray

    @property
    def change(self) -> float:
        return self.lengths.mean() / self.raw_lengths.mean() - 1

    @property
    def errors(self) -> dict[str, float]:
        """Paired standard errors of `change`. That over prompts takes the drafts as they are."""
        by_seed = (self.lengths - self.raw_lengths) / self.raw_lengths.mean()
        samples = {"prompts": self.by_prompt, "seeds": by_seed}
        return {name: v.std(ddof=1) / len(v) ** 0.5 for name, v in samples.items() if len(v) > 1}

    def __str__(self) -> str:
        copy, lengths = self.copy, " ".join(f"{length:.3f}" for length in self.lengths)
        text = f"by seed {lengths}, mean {self.lengths.mean():.3f}"
        if copy["codec"] == "raw":
            return f"raw: {text}"
        errors = ", ".join(f"± {error:.2%} over {name}" for name, error in self.errors.items())
        return (
            f"{copy['codec']}: {copy['ratio']:.2f}x smaller than bf16, row error "
            f"{' and '.join(f'{error:.1%}' for error in copy['row_errors'])}; {text}, "
            f"against raw {self.change:+.2%} ({errors})"
        )


def train(study: Study, algorithm: str, codec: str, seed: int) -> None:
    raw = study.cache("states")
    # A preset is named by what it stands for, so that a change to it cannot reuse a run.
    codec = codec if codec == "fp8" else str(Codec.parse(codec))
    name = codec.translate(str.maketrans(":,.", "--_", "=%"))
    cache = raw if codec == "raw" else study.work / f"states-{name}"
    copy = study.once(f"copy-{name}", lambda: make_copy(raw, cache, codec))
    run = study.train(f"{algorithm}-{name}-{seed}", algorithm, cache, seed=seed)
    point = {"algorithm": algorithm, "seed": seed, "copy": copy, "counts": run["counts"]}
    study.once(f"point-{algorithm}-{name}-{seed}", lambda: point)


def make_copy(raw: Path, out: Path, codec: str) -> Result:
    source = speccache.Dataset(raw)
    values = sum(source[0][name][0].numel() for name in HIDDEN)
    if codec == "raw":
        size = 2 * values
    elif codec == "fp8":
        write_fp8(source, out)
        size = values + 4 * (len(source.layers) + 1)
    else:
        size = speccache.convert(raw, out, codec=codec)["shard_bytes"] / source.lengths.sum()
    errors = [
        [((b[name] - a[name]).norm(dim=-1) / a[name].norm(dim=-1)).sum(0) for name in HIDDEN]
        for a, b in zip(source, speccache.Dataset(out), strict=True)
    ]
    worst = [
        float(sum(field).max()) / int(source.lengths.sum()) for field in zip(*errors, strict=True)
    ]
    return {"codec": codec, "ratio": float(2 * values / size), "row_errors": worst}


class CachedPrompts(PromptSource):
    """A cache's tokens, with their indices as ids, and its tokenizer."""

    def __init__(self, cache: speccache.Dataset) -> None:
        self._cache, self.tokenizer = cache, cache.manifest.tokenizer

    def identify(self, pinned: object) -> Result:
        return {}

    def read(self, reporter: speccache.Reporter) -> Iterator[speccache.Prompt]:
        for number, row in enumerate(self._cache.select(())):
            yield speccache.Prompt(str(number), row["input_ids"].numpy(), row["loss_mask"].numpy())

    def tokenizer_json(self) -> str | None:
        return self._cache.tokenizer_json


def write_fp8(source: speccache.Dataset, out: Path) -> None:
    """Write a raw cache of the values that float8_e4m3fn holds, with a scale for each row."""
    manifest = source.manifest
    recipe = speccache.Recipe(
        [manifest.field(name) for name in HIDDEN],
        {"fp8_of": manifest.digest},
        target=manifest.target,
        target_config=json.dumps(source.target_config),
        head_bytes=manifest.file("target/weights.safetensors").bytes,
    )
    with speccache.Writer(out, CachedPrompts(source), recipe) as writer:
        if writer.needs_head:
            writer.write_head(source.head)
        for batch in writer.batches():
            for prompt in batch:
                sample = source[int(prompt.id)]
                writer.write(prompt, {name: through_fp8(sample[name]) for name in HIDDEN})


def through_fp8(states: torch.Tensor) -> torch.Tensor:
    scales = states.abs().amax(-1, keepdim=True) / 448
    return (states / scales).to(torch.float8_e4m3fn).float() * scales


def read_points(work: Path) -> Iterator[Point]:
    runs = defaultdict(lambda: defaultdict(dict))
    for path in sorted(work.glob("*/point-*.json")):
        run, (model, scale) = json.loads(path.read_text()), path.parent.name.split("-")
        runs[model, float(scale), run["algorithm"]][run["copy"]["codec"]][run["seed"]] = run
    for study, by_codec in runs.items():
        raw, points = by_codec.get("raw", {}), []
        for own in by_codec.values():
            if seeds := sorted(own.keys() & raw.keys()):
                (lengths, shares), (raw_lengths, raw_shares) = (
                    map(np.array, zip(*(accept_length(side[seed]) for seed in seeds), strict=True))
                    for side in (own, raw)
                )
                by_prompt = (shares - raw_shares).mean(0) / raw_lengths.mean()
                points.append(Point(study, own[seeds[0]]["copy"], lengths, raw_lengths, by_prompt))
        yield from sorted(points, key=lambda point: point.copy["ratio"])


def plot(studies: dict[tuple[str, float, str], list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.axhspan(-100 * MOST_LOSS, 100 * MOST_LOSS, color="0.92", label="within 1% of raw")
    axes.axhline(0, color="0.5", linewidth=0.8)
    ratios = {}
    for number, ((model, scale, algorithm), (raw, *points)) in enumerate(studies.items()):
        if not points:
            continue
        label = f"{algorithm}, SmolLM2-{model}, {PROMPTS['states'] * scale:g} answers"
        axes.errorbar(
            # The studies stand a little apart, so that their bars do not hide each other.
            [point.copy["ratio"] * 1.015 ** (number - len(studies) / 2) for point in points],
            [100 * point.change for point in points],
            [100 * max(point.errors.values()) for point in points],
            fmt="osD^vP"[number % 6] + "-",
            linewidth=0.8,
            capsize=2,
            label=f"{label} (raw: {raw.lengths.mean():.2f})",
        )
        for point in points:
            ratios.setdefault(point.copy["codec"], point.copy["ratio"])
    names = {str(Codec.parse(PRESET)): PRESET}
    axes.set_xscale("log")
    axes.set_xticks([2, 3, 5, 10, 15, 20], labels=[2, 3, 5, 10, 15, 20])
    axes.minorticks_off()
    # A codec is named at its size in the first study that has it.
    top = axes.secondary_xaxis("top")
    top.minorticks_off()
    top.set_xticks(
        list(ratios.values()),
        labels=[names.get(codec, codec.removeprefix("compact:")) for codec in ratios],
        rotation=35,
        ha="left",
        fontsize=8,
    )
    axes.set(xlabel="Times smaller than bf16", ylabel="Accepted length against raw, %")
    axes.legend(loc="lower left", fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with `messages`.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", choices=MODELS, default="135M")
    parser.add_argument("--scale", type=float, default=1, help="Of the prompts and the steps.")
    parser.add_argument("--algorithms", nargs="+", default=("eagle3", "dspark"))
    parser.add_argument("--codecs", nargs="+", default=(PRESET, CONTROL), help="And raw. Or fp8.")
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=(0, 1, 2), help="None only reports."
    )
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model, scale, work = arguments.model, arguments.scale, arguments.work.absolute()
    # The smallest study is that of drafts.py, with its cache.
    capture = speccache.capture if (model, scale) == ("135M", 1) else greedy_capture.capture
    study = Study(arguments.data, work / f"{model}-{scale:g}", scale, None, MODELS[model], capture)
    for seed in arguments.seeds:
        for algorithm in arguments.algorithms:
            for codec in dict.fromkeys(["raw", *arguments.codecs]):
                train(study, algorithm, codec, seed)

    studies, missed = defaultdict(list), False
    for point in read_points(work):
        if point.study not in studies:
            print("SmolLM2-{}, scale {:g}, {}".format(*point.study))
        studies[point.study].append(point)
        print(f"  {point}")
        for target, is_met in (
            (f"{LEAST_RATIO}x smaller", point.copy["ratio"] >= LEAST_RATIO),
            (f"within {MOST_LOSS:.0%} of raw", point.change >= -MOST_LOSS),
        ):
            if point.copy["codec"] == str(Codec.parse(PRESET)) and not is_met:
                print(f"    This misses the target: {target}.")
                missed = True
    if arguments.plot:
        plot(studies, arguments.plot)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

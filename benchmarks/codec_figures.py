"""Each codec's size, error and speed on a raw cache, beside scaled fp8, zstd and Blosc2.

    python benchmarks/codec_figures.py --data FILE [--limit 200] [--system-words N|--slowdown]
    python benchmarks/codec_figures.py --cache RAW [--limit 200] [--noise] [--plot FILE]
    python benchmarks/codec_figures.py --reading [--widths 4096 576]

Sizes are of the shards, so without the target's weights. Speeds are decoded bytes in a CPU second.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from measuring import measure_capture
from stand_in import LAYERS, make_states, sample_lengths

import speccache
from speccache.codecs import hidden
from speccache.reading.cache import Cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CODECS = "lossless,int8,compact:0.5%,compact,compact:1.5%,compact:2%,compact:3%"
#: The least share of raw's rate at which a codec is to be read, at width 4096.
READ_TARGETS = {"lossless": None, "int8": 0.5, "compact": 0.35, "compact:draft": 0.35}
BASELINE_SAMPLES, NOISE_SAMPLES, TIMED_SAMPLES, PASSES = 40, 8, 60, 5


@dataclass
class Figures:
    name: str
    ratio: float | None
    #: The mean row error of the worst column.
    error: float = 0
    tvd: float = 0
    top1: float = 1
    #: GB/s: of decoding; of that with opening, reading and checking each sample; of converting.
    decode: float | None = None
    read: float | None = None
    write: float | None = None

    def __str__(self) -> str:
        numbers = (self.ratio, self.decode, self.read, self.write)
        ratio, *speeds = (f"{n:7.2f}" if n else " " * 7 for n in numbers)
        errors = f"{self.error:7.2%} {self.tvd:8.4f} {self.top1:7.1%}"
        return f"{self.name:22} {ratio} {errors}" + "".join(speeds)


def capture(options: argparse.Namespace, out: Path) -> Path:
    """Capture the data. A system prompt is made of the words of its last rows."""
    data = options.data
    if options.system_words:
        rows = [json.loads(line) for line in data.read_bytes().splitlines() if line.strip()]
        words = [w for row in rows[::-1][:200] for w in row["messages"][-1]["content"].split()]
        system = {"role": "system", "content": " ".join(words[: options.system_words])}
        data = out / "rows.jsonl"
        with data.open("w") as file:
            for row in rows[: options.limit]:
                turns = [turn for turn in row["messages"] if turn["role"] != "system"]
                print(json.dumps(row | {"messages": [system, *turns]}), file=file)
    speccache.capture(model=options.model, data=data, out=out / "source", limit=options.limit)
    return out / "source"


def slowdown(options: argparse.Namespace, out: Path) -> None:
    """Capture with each codec, after one warm-up sample that compiles it."""
    settings = {"model": options.model, "data": options.data}
    for codec in ["raw", *options.codecs.split(",")]:
        if codec != "raw":
            speccache.convert(out / "raw", out / f"first {codec}", codec=codec, samples="0:1")
        run = measure_capture(out=out / codec, codec=codec, limit=options.limit, **settings)
        print(f"{codec:22} {run['seconds']:7.1f} s {run['cpu_seconds']:7.1f} CPU s", flush=True)


def read_speed(folder: Path) -> float:
    """The best of a few passes over hidden states, into reused memory as the Loader reads."""
    cache = Cache(folder)
    columns = [column for column in cache.columns.values() if column.hidden]
    lengths = cache.index.numbers("length")[:TIMED_SAMPLES].tolist()
    out = np.empty((len(columns), max(lengths), columns[0].field.width), columns[0].storage_dtype)
    seconds = np.empty((PASSES, len(lengths)))
    for attempt, number in np.ndindex(seconds.shape):
        started = time.thread_time()
        with cache.open_sample(number) as sample:
            sample.read_into(columns, out[:, : lengths[number]].swapaxes(0, 1))
        seconds[attempt, number] = time.thread_time() - started
    return float(sum(lengths) * out[:, 0].nbytes / seconds.min(0).sum() / 1e9)


def read_ratios(scratch: Path, width: int) -> None:
    """Read synthetic states, more than the processor's caches hold, from the page cache."""
    lengths = sample_lengths(2048)
    samples = make_states(lengths, width).split(lengths, 1) * (2 * -(-4096 // width))
    random = np.random.default_rng(0)
    prompts = [
        speccache.Prompt(str(number), random.integers(1000, size=n), np.ones(n, bool))
        for number, n in enumerate(rows.shape[1] for rows in samples)
    ]
    fields = [
        speccache.Field(name="aux_hidden", dtype="bfloat16", shape=(width,), layers=LAYERS),
        speccache.Field(name="last_hidden", dtype="bfloat16", shape=(width,)),
    ]
    folders = {codec: scratch / f"{width} {codec}" for codec in ("raw", *READ_TARGETS)}
    for codec, folder in folders.items():
        with speccache.Writer(folder, prompts, speccache.Recipe(fields, {}), codec=codec) as writer:
            for prompt in itertools.chain.from_iterable(writer.batches()):
                rows = samples[int(prompt.id)].transpose(0, 1)
                writer.write(prompt, {"aux_hidden": rows[:, :-1], "last_hidden": rows[:, -1]})
    # In turns, so that a busy moment of the machine does not fall on one codec.
    turns = [[read_speed(folder) for folder in folders.values()] for _ in range(2)]
    raw, *rates = np.max(turns, 0)
    print(f"Width {width}, with checksums, on one core: raw reads {raw:.2f} GB a CPU second")
    for (codec, target), rate in zip(READ_TARGETS.items(), rates, strict=True):
        note = f" (the target is {target:.0%})" if target and width == 4096 else ""
        print(f"  {codec:14} {rate:5.2f} GB, {rate / raw:.0%} of raw{note}", flush=True)


def decode_speed(folder: Path) -> float:
    """The same, from blocks that are in memory."""
    cache, decoded, seconds = Cache(folder), 0, 0.0
    columns = [column for column in cache.columns.values() if column.hidden]
    out = np.empty((len(columns), 256, columns[0].field.width), columns[0].storage_dtype)
    for number in range(min(len(cache), TIMED_SAMPLES)):
        with cache.open_sample(number) as sample:
            for _, tokens, blocks in sample.record.spans():
                data = [sample.file.read(*blocks[column.part][:2]) for column in columns]
                passes = []
                for _ in range(PASSES):
                    started, chunk = time.thread_time(), None
                    for column, block, rows in zip(columns, data, out[:, :tokens], strict=True):
                        base = chunk if column.base else None
                        chunk = hidden.parse(sample.record.codec, column.field, tokens, block, base)
                        chunk.write(0, rows)
                    passes.append(time.thread_time() - started)
                decoded, seconds = decoded + out[:, :tokens].nbytes, seconds + min(passes)
    return decoded / seconds / 1e9


def shard_bytes(folder: Path) -> int:
    return sum(shard.bytes for shard in Cache(folder).manifest.shards)


def convert_seconds(source: Path, out: Path, **options: Any) -> float:
    started = time.process_time()
    speccache.convert(source, out, **options)
    return time.process_time() - started


def measure_codec(raw: Path, codec: str, out: Path, shard_tokens: int | None) -> Figures:
    # This compiles the codec, or loads it.
    convert_seconds(raw, out / "first", codec=codec, samples="0:1")
    read_speed(out / "first")
    # Subtract the fixed overhead of a conversion.
    seconds = convert_seconds(raw, out / "all", codec=codec, shard_tokens=shard_tokens)
    seconds -= convert_seconds(raw, out / "again", codec=codec, samples="0:1")
    figures = Figures(codec, shard_bytes(raw) / shard_bytes(out / "all"))
    figures.read, figures.write = read_speed(out / "all"), shard_bytes(raw) / seconds / 1e9
    figures.decode = decode_speed(out / "all")
    found = speccache.diff(raw, out / "all", quick=True)
    figures.error = max((column.mean_relative_error for column in found.columns), default=0)
    if found.predictions:
        figures.tvd, figures.top1 = found.predictions.mean_tvd, found.predictions.top1_agreement
    return figures


def states_of(sample: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([sample["aux_hidden"], sample["last_hidden"][:, None]], 1)


def compare(
    figures: Figures, dataset: speccache.Dataset, given: torch.Tensor, found: torch.Tensor
) -> Figures:
    given, found = given.float(), found.float()
    figures.error = float(((given - found).norm(dim=-1) / given.norm(dim=-1)).mean(0).max())
    stride = -(-len(given) // 2048)
    p, q = (dataset.logits(rows[::stride, -1]).softmax(-1) for rows in (given, found))
    figures.tvd = float((p - q).abs().sum(-1).mean() / 2)
    figures.top1 = float((p.argmax(-1) == q.argmax(-1)).float().mean())
    return figures


def baselines(dataset: speccache.Dataset) -> Iterator[Figures]:
    samples = [states_of(dataset[n]) for n in range(min(len(dataset), BASELINE_SAMPLES))]
    states = torch.cat(samples)
    compressors: dict[str, Callable[[bytes], bytes]] = {"zstd": zstandard.compress}
    try:
        import blosc2

        compressors["Blosc2"] = lambda data: blosc2.compress2(
            data, typesize=states.itemsize, codec=blosc2.Codec.ZSTD, clevel=5, nthreads=1
        )
    except ImportError:
        print("Blosc2 is left out: pip install blosc2")
    columns = [c.contiguous().view(torch.uint8).numpy() for s in samples for c in s.unbind(1)]
    for name, compress in compressors.items():
        yield Figures(name, states.nbytes / sum(len(compress(c.tobytes())) for c in columns))
    scales = states.float().abs().amax(-1, keepdim=True) / 448
    fp8 = (states / scales).to(torch.float8_e4m3fn)
    ratio = states.nbytes / (fp8.nbytes + scales.nbytes)
    yield compare(Figures("scaled fp8", ratio), dataset, states, fp8.float() * scales)


def noise(dataset: speccache.Dataset, model: str) -> Figures:
    """Compare the cache with the same forward in float32."""
    import transformers

    decoder = transformers.AutoModel.from_pretrained(model, dtype=torch.float32).eval()
    samples = [dataset[n] for n in range(min(len(dataset), NOISE_SAMPLES))]
    exact = []
    for sample in samples:
        with torch.inference_mode():
            states = decoder(sample["input_ids"][None], output_hidden_states=True).hidden_states
        slots = [-1 if layer == "final" else layer + 1 for layer in (*dataset.layers, "final")]
        exact.append(torch.stack([states[slot][0] for slot in slots], 1))
    found = torch.cat([states_of(sample) for sample in samples])
    return compare(Figures("the forward's rounding", None), dataset, torch.cat(exact), found)


def plot(results: list[Figures], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    curve = sorted((r.tvd, r.ratio) for r in results if r.name.startswith("compact"))
    axes.plot(*zip(*curve, strict=True), color="tab:blue")
    for result in results:
        if result.ratio is None:
            axes.axvline(result.tvd, color="tab:red", linestyle=":")
            axes.text(result.tvd, 1.03, " bf16 against fp32 forward", color="tab:red")
            continue
        color = "tab:blue" if result.read else "tab:gray"
        axes.plot(result.tvd, result.ratio, "o", color=color)
        point = (result.tvd, result.ratio)
        axes.annotate(result.name, point, (6, -7), textcoords="offset points", color=color)
    axes.set(title=title, xlabel="Mean TVD of the next-token distribution", ylabel="Times smaller")
    axes.margins(x=0.15)
    axes.set(xlim=(-0.001, None), ylim=(1, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--cache", type=Path, help="a raw cache with aux, last and the head")
    source.add_argument("--data", type=Path, help="conversations to capture first, as JSON Lines")
    source.add_argument("--reading", action="store_true", help="only read rates, with no model")
    parser.add_argument("--widths", type=int, nargs="+", default=[4096, 576], help="for --reading")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--limit", type=int, default=200, help="samples")
    parser.add_argument("--system-words", type=int, help="give --data a system prompt this long")
    parser.add_argument("--shard-tokens", type=int)
    parser.add_argument("--codecs", default=CODECS)
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--noise", action="store_true", help="run --model in float32 too")
    parser.add_argument("--slowdown", action="store_true", help="only time captures of --data")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)

    def measure(scratch: Path) -> Iterator[Figures]:
        raw, cache = scratch / "raw", options.cache or capture(options, scratch)
        count = min(options.limit, len(Cache(cache)))
        speccache.convert(cache, raw, codec="raw", fields="aux,last", samples=f"0:{count}")
        dataset = speccache.Dataset(raw)
        print(f"{count:,} samples, {dataset.manifest.totals.tokens:,} tokens")
        print(f"{'':22} smaller   error      TVD   top-1 decode   read  write")
        print(Figures("raw", 1, read=read_speed(raw)))
        for codec in options.codecs.split(","):
            with tempfile.TemporaryDirectory(dir=scratch) as out:
                yield measure_codec(raw, codec, Path(out), options.shard_tokens)
        if not options.no_baselines:
            yield from baselines(dataset)
        if options.noise:
            yield noise(dataset, options.model)

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        if options.reading:
            for width in options.widths:
                read_ratios(Path(scratch), width)
            return None
        if options.slowdown:
            return slowdown(options, Path(scratch))
        for result in measure(Path(scratch)):
            print(result, flush=True)
            results.append(result)
    if options.plot:
        plot(results, options.model.rpartition("/")[2], options.plot)


if __name__ == "__main__":
    main()

"""Capture beside a bare forward for each codec, and the Loader's rate to the device.

    python benchmarks/gpu.py [--folder build] [--tokens 524288] [--codecs raw int8] [--tiny]

The target has random weights in Qwen3-4B's shapes, and the samples are random tokens, so nothing
is downloaded. The folder needs 26 GB. Each part runs in a process of its own with a time limit, and
a failure leaves the others to run. `--tiny` runs small shapes on a CPU, to test this script.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
import transformers
from measuring import Stopwatch
from synthetic import LAYERS, WIDTH, sample_lengths

import speccache
from speccache_forward.producer import ForwardProducer

LOSSY = ["compact", "compact:draft", "int8"]
CODECS = ["raw", *LOSSY, "lossless"]
QWEN3_4B = {
    "hidden_size": WIDTH,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
TINY = QWEN3_4B | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 512}
# The bare forward's batch has as many tokens as a pack, in samples of the data's mean length.
BATCH_TOKENS, BARE_LENGTH = 8192, 256
TOTAL_SECONDS, PART_SECONDS = 450, 150
READ_SECONDS = {"cuda": 5, "cpu": 0.1}


@dataclasses.dataclass(frozen=True)
class Target:
    """A checkpoint and its data."""

    folder: Path
    device: str
    shapes: dict[str, int]
    tokens: int

    def save(self) -> transformers.PreTrainedModel:
        config = transformers.Qwen3Config(**self.shapes, tie_word_embeddings=True)
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.folder / "model", max_shard_size="1GB")
        lengths = sample_lengths(None, "", self.tokens // 8)
        random = np.random.default_rng(0)
        with (self.folder / "rows.jsonl").open("w") as rows:
            for length in lengths[: np.searchsorted(np.cumsum(lengths), self.tokens) + 1]:
                ids = random.integers(config.vocab_size, size=length).tolist()
                print(json.dumps({"input_ids": ids, "loss_mask": [1] * length}), file=rows)
        return model.eval()

    def settings(self, codec: str) -> speccache.CaptureSettings:
        return speccache.CaptureSettings.parse(
            {
                "model": self.folder / "model",
                "data": self.folder / "rows.jsonl",
                "out": self.folder / "cache",
                "layers": LAYERS if self.shapes == QWEN3_4B else [0, 1],
                "device": self.device,
                "codec": codec,
                "workers": 1,
            }
        )

    def clock(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, work: Callable[[], object], times: int) -> float:
        """Return the mean time of the work, after one run to warm up."""
        work()
        start = self.clock()
        for _ in range(times):
            work()
        return (self.clock() - start) / times


class Accounts(Stopwatch):
    split = ""

    def time_spent(self, seconds: Mapping[str, float]) -> None:
        total = sum(seconds.values()) or 1
        self.split = ", ".join(f"{name} {time / total:.0%}" for name, time in seconds.items())


def say(text: str) -> None:
    print(text, flush=True)


@torch.no_grad()
def bare_forward(target: Target, warm_up: Target) -> None:
    name = "a CPU" if target.device == "cpu" else torch.cuda.get_device_name()
    say(f"{name}, {len(os.sched_getaffinity(0))} host cores, torch {torch.__version__}")
    warm_up.save()
    decoder = target.save().base_model
    shape = (min(BATCH_TOKENS, target.tokens) // BARE_LENGTH, BARE_LENGTH)
    ids = torch.randint(target.shapes["vocab_size"], shape, device=target.device)
    times = max(1, target.tokens // ids.numel() // 2)
    rate = ids.numel() / target.seconds(lambda: decoder(input_ids=ids, use_cache=False), times)
    say(f"bare forward: {rate:,.0f} tokens/s")
    (target.folder / "bare").write_text(str(rate))


def label(codec: str, place: str) -> str:
    return f"{codec} quantised on the {place}" if place else codec


def beside_bare(target: Target, rate: float) -> str:
    bare = target.folder / "bare"
    share = f", {rate / float(bare.read_text()):.0%} of the bare forward" if bare.exists() else ""
    return f"{rate:,.0f} tokens/s{share}"


def producer_alone(target: Target) -> None:
    """The capture's own packs and hooks, with nothing written."""
    producer = ForwardProducer(target.settings("raw"))
    producer.load()
    lines = (target.folder / "rows.jsonl").read_text().splitlines()
    samples = (np.array(json.loads(line)["input_ids"]) for line in lines[: len(lines) // 4 + 1])
    prompts = [speccache.Prompt("", ids, ids >= 0) for ids in samples]
    seconds = target.seconds(lambda: sum(1 for _ in producer.forward(prompts)), 1)
    say(f"packed forwards, not written: {beside_bare(target, sum(map(len, prompts)) / seconds)}")


def capture_and_load(target: Target, warm_up: Target, codec: str, place: str) -> None:
    """`place` is where a lossy codec quantises."""
    if place:
        os.environ["SPECCACHE_QUANTISE_ON"] = place
    # This compiles the codec's loops, which would otherwise be timed.
    speccache.Capture(warm_up.settings(codec)).run()
    list(speccache.Loader(speccache.Dataset(warm_up.folder / "cache"), device=target.device))
    stopwatch = Accounts()
    manifest = speccache.Capture(target.settings(codec), reporter=stopwatch).run()
    assert stopwatch.started is not None
    seconds = time.perf_counter() - stopwatch.started[0]
    cores = (time.process_time() - stopwatch.started[1]) / seconds
    stored = sum(shard.bytes for shard in manifest.shards)
    say(
        f"capture, {label(codec, place)}: {beside_bare(target, manifest.totals.tokens / seconds)}; "
        f"{stored / 1e9:.2f} GB stored at {stored / seconds / 1e9:.2f} GB/s, on {cores:.1f} cores; "
        f"{stopwatch.split}"
    )
    if place != "host":
        load(target, codec)


def load(target: Target, codec: str) -> None:
    dataset = speccache.Dataset(target.folder / "cache")
    loader = speccache.Loader(dataset, max_tokens=BATCH_TOKENS, device=target.device)
    start, tokens, size = target.clock(), 0, 0
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        tokens += batch["input_ids"].numel()
        size += batch["aux_hidden"].nbytes + batch["last_hidden"].nbytes
        if time.perf_counter() - start > READ_SECONDS[target.device]:
            break
    seconds = target.clock() - start
    say(f"Loader, {codec}: {tokens / seconds:,.0f} tokens/s, {size / seconds / 1e9:.2f} GB/s")


def bare_copy(target: Target) -> None:
    size = BATCH_TOKENS * (len(LAYERS) + 1) * target.shapes["hidden_size"] * 2
    host = torch.ones(size, dtype=torch.uint8, pin_memory=target.device != "cpu")
    there = torch.empty_like(host, device=target.device)
    seconds = target.seconds(lambda: there.copy_(host, non_blocking=True), 20)
    say(f"bare copy to the device: {size / seconds / 1e9:.2f} GB/s")


def run_part(name: str, deadline: float, part: Callable[..., None], *arguments: object) -> bool:
    """Run the part, and return whether it succeeded. Its first argument is the target."""
    target, seconds = arguments[0], min(PART_SECONDS, deadline - time.monotonic())
    assert isinstance(target, Target)
    if seconds <= 0:
        say(f"{name}: FAILED, since no time was left")
        return False
    # A fork spares the imports, but CUDA does not survive one.
    context = multiprocessing.get_context("fork" if target.device == "cpu" else "spawn")
    process = context.Process(target=part, args=arguments)
    process.start()
    process.join(seconds)
    if (code := process.exitcode) != 0:
        say(f"{name}: FAILED " + (f"after {seconds:.0f} s" if code is None else f"with {code}"))
    process.kill()
    process.join()
    return code == 0


def main() -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--codecs", nargs="+", default=CODECS)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. Install a CUDA build of torch, or give --tiny.")
    device, shapes, tokens = ("cpu", TINY, 2000) if arguments.tiny else ("cuda", QWEN3_4B, 1 << 19)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        target = Target(Path(name, "target"), device, shapes, arguments.tokens or tokens)
        warm_up = Target(Path(name, "warm-up"), device, TINY, 600)
        passed = [
            run_part("bare forward", deadline, bare_forward, target, warm_up),
            run_part("packed forwards", deadline, producer_alone, target),
        ]
        passed.append(run_part("bare copy", deadline, bare_copy, target))
        runs = [(codec, "gpu" if codec in LOSSY else "") for codec in arguments.codecs]
        runs += [(codec, "host") for codec in arguments.codecs if codec in LOSSY]
        for run in runs:
            passed.append(run_part(label(*run), deadline, capture_and_load, target, warm_up, *run))
            for each in (target, warm_up):
                shutil.rmtree(each.folder / "cache", ignore_errors=True)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

"""Capture against padded batches and a bare loop, on two ranks, and as the data grows.

    python benchmarks/capture.py --data FILE [--limit 200] [--only loop padded ranks memory]

Every process has one thread. Start-up is left out, and writing is included.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import transformers
from measuring import measure_capture

import speccache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = ["loop", "padded", "ranks", "memory"]


def baselines(
    model: str, cache: Path, only: list[str]
) -> Iterator[tuple[str, float, tuple[float, float]]]:
    """Yield the target, seconds and CPU seconds of forwards that write nothing."""
    torch.set_num_threads(1)
    samples = [sample["input_ids"] for sample in speccache.Dataset(cache, fields=[])]
    decoder = transformers.AutoModel.from_pretrained(model).eval()
    options = {"use_cache": False, "output_hidden_states": True}

    def one_at_a_time() -> None:
        for ids in samples:
            decoder(input_ids=ids[None], **options)

    def padded() -> None:
        for start in range(0, len(samples), 16):
            decoder(
                **speccache.collate([{"input_ids": ids} for ids in samples[start : start + 16]]),
                **options,
            )

    def timed(work: Callable[[], None]) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        with torch.inference_mode():
            work()
        return time.perf_counter() - wall, time.process_time() - cpu

    timed(lambda: decoder(input_ids=samples[0][None], **options))
    if "loop" in only:
        yield "a bare one-sample loop", 1.2, timed(one_at_a_time)
    if "padded" in only:
        yield "padded batches of 16", 3, timed(padded)


def memory(scratch: Path) -> None:
    """A model too small to matter, so that the peak is the capture's own."""
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=512,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=1,
        head_dim=16,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(scratch / "tiny")
    peaks = []
    for rows in (400, 4000):
        data = scratch / f"{rows}.jsonl"
        data.write_text(
            (json.dumps({"input_ids": [*range(250)], "loss_mask": [1] * 250}) + "\n") * rows
        )
        run = measure_capture(
            model=scratch / "tiny", data=data, out=scratch / str(rows), device="cpu", workers=1
        )
        peaks.append(run["peak_bytes"])
        size = speccache.inspect(scratch / str(rows))["bytes"]
        print(
            f"a cache of {size / 1e9:.1f} GB: peak {peaks[-1] / 1e6:.0f} MB "
            f"({peaks[-1] / peaks[0]:.2f}x)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default="examples/conversations.jsonl")
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    job = {
        "model": arguments.model,
        "data": arguments.data,
        "limit": arguments.limit,
        "device": "cpu",
    }
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "memory" in arguments.only:
            memory(scratch)
        if arguments.only == ["memory"]:
            return
        ours = measure_capture(out=scratch / "one", **job)
        tokens = ours["tokens"]
        print(f"capture: {tokens / ours['seconds']:.0f} tokens/s on {tokens:,} tokens")
        if "ranks" in arguments.only:
            two = measure_capture(2, out=scratch / "two", **job)
            print(
                f"two ranks: {tokens / two['seconds']:.0f} tokens/s, "
                f"{ours['seconds'] / two['seconds']:.2f}x one; the target is 1.8x"
            )
        for baseline, target, (wall, cpu) in baselines(
            arguments.model, scratch / "one", arguments.only
        ):
            print(
                f"{baseline}: {tokens / wall:.0f} tokens/s, {tokens / cpu:.1f} by CPU time; "
                f"capture is {wall / ours['seconds']:.2f}x, {cpu / ours['cpu_seconds']:.2f}x by "
                f"CPU time; the target is {target}x"
            )


if __name__ == "__main__":
    main()

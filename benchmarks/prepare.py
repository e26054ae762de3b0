"""Time and memory of turning conversations into tokens and masks.

    python benchmarks/prepare.py [--rows 200000] [--turns N ...] [--chat-template FILE]

Times are CPU seconds of all processes together, which other load on the machine hardly moves.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from speccache import CaptureSettings, Prompt, Reporter
from speccache.plugin import PromptSource, TargetInfo
from speccache_prompts import make_source

TARGET = TargetInfo(model_type="any", num_layers=1, hidden_size=1, vocab_size=1 << 20)
SYLLABLES = ("the", "an", "re", "ing", "con", "at", "or", "pro", "ment", "is", "al", "de", "un")
LONG_CONVERSATIONS = 200


def write_conversations(path: Path, count: int, turns: list[int]) -> Path:
    draw = random.Random(0)
    words = ["".join(draw.choices(SYLLABLES, k=draw.randint(1, 3))) for _ in range(5000)]
    with path.open("w") as file:
        for _ in range(count):
            messages = [
                {"role": role, "content": " ".join(draw.choices(words, k=length)) + "."}
                for _ in range(draw.choice(turns))
                for role, length in (("user", 25), ("assistant", draw.randint(30, 90)))
            ]
            print(json.dumps({"messages": messages}), file=file)
    return path


def cpu_seconds(work: Callable[[], object]) -> float:
    """A worker's CPU time is included once it has exited."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def source_of(data: Path, **settings: Any) -> PromptSource:
    return make_source(CaptureSettings.parse({"data": data, "out": "unused", **settings}), TARGET)


def one_pass(data: Path, settings: dict[str, Any]) -> tuple[float, float, int]:
    """Return CPU seconds, wall seconds and tokens, without the loading of the tokenizer."""
    source, tokens = source_of(data, **settings), 0

    def drain() -> None:
        nonlocal tokens
        tokens = sum(len(item) for item in source.read(Reporter()) if isinstance(item, Prompt))

    start = time.perf_counter()
    return cpu_seconds(drain), time.perf_counter() - start, tokens


def watched_pass(data: Path, settings: dict[str, Any]) -> tuple[float, float, int, int]:
    """Make a pass in a fresh process, and add the peak of its and its workers' resident bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        future, peak = pool.submit(one_pass, data, settings), 0
        while not future.done():
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
        return (*future.result(), peak)


def baseline(data: Path, settings: dict[str, Any], *, tokenize: bool) -> float:
    """CPU seconds for one `apply_chat_template` on each conversation, which gives no mask."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(settings["model"], model_max_length=1 << 30)
    if settings["chat_template"]:
        tokenizer.chat_template = Path(settings["chat_template"]).read_text()

    def render() -> None:
        with data.open() as lines:
            for line in lines:
                tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=tokenize)

    return cpu_seconds(render)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000, help="0 skips the scale part")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template")
    parser.add_argument("--turns", type=int, nargs="+", default=[10, 40, 160])
    parser.add_argument("--workers", type=int, default=4)
    options = parser.parse_args()
    settings = {"model": options.model, "chat_template": options.chat_template}
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    with tempfile.TemporaryDirectory() as folder:
        per_row = 0.0
        for rows in (options.rows // 4, options.rows) if options.rows else ():
            data = write_conversations(Path(folder, f"{rows}.jsonl"), rows, [1, 1, 1, 2, 3])
            cpu, wall, tokens, peak = watched_pass(data, {**settings, "workers": options.workers})
            per_row = per_row or baseline(data, settings, tokenize=True) / rows
            print(
                f"{rows:,} conversations, {tokens:,} tokens, {options.workers} workers: "
                f"{cpu:.1f} CPU s ({cpu / rows * 1e3:.2f} ms a row, {cpu / rows / per_row:.2f} x "
                f"one apply_chat_template), {wall:.1f} s on the clock, peak {peak / 1e6:.0f} MB",
                flush=True,
            )
        for turns in options.turns:
            data = write_conversations(Path(folder, "long.jsonl"), LONG_CONVERSATIONS, [turns])
            cpu, _, _ = one_pass(data, {**settings, "workers": 1})
            once, text = (baseline(data, settings, tokenize=flag) for flag in (True, False))
            print(
                f"{turns} turns: {cpu / LONG_CONVERSATIONS * 1e3:.1f} CPU ms a conversation, "
                f"{cpu / once:.2f} x one apply_chat_template ({cpu / text:.0f} x its text alone)",
                flush=True,
            )


if __name__ == "__main__":
    main()

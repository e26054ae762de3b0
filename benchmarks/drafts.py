"""Train drafts from caches of SmolLM2, and measure their acceptance on held-out prompts.

    python benchmarks/drafts.py --data FILE --work FOLDER [--sglang build/sglang] [--scale 1]

Each stage keeps its result in --work, so a rerun does only what is missing. Exits with 1 if a
figure misses its target.
"""

import argparse
import json
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from filelock import FileLock
from server_capture import serving

import speccache
from speccache.plugin import file_sha256, load_config
from speccache_draft import cache_evaluation
from speccache_draft.evaluation import evaluate
from speccache_draft.settings import EvaluateSettings, TrainSettings
from speccache_draft.training import train
from speccache_topk import Policy

REPOSITORY = Path(__file__).parents[1]
LAUNCHER = REPOSITORY / "producers" / "speccache_sglang" / "server" / "launch_cpu.py"
TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
LAYERS = {TARGET: "1,14,27", LARGER_TARGET: "1,15,29"}
SAMPLED = Policy(20, temperature=0.7)
#: Prompts to train on, from the data's start, and to measure on, from its end.
PROMPTS = {"states": 240, "states-held-out": 80, "policy": 128, "policy-held-out": 200}
PROMPTS |= {"swap": 64, "swap-held-out": 32}
DECODED_PROMPTS, PROMPT_CHARACTERS, NEW_TOKENS, LONGEST_BLOCK = 8, 300, 64, 7
LEAST_LENGTH, SERVED_TOLERANCE = 1.3, 0.02

Result = dict[str, Any]


class Study:
    def __init__(
        self,
        data: Path,
        work: Path,
        scale: float,
        sglang: Path | None,
        target: str = TARGET,
        capture: Callable[..., speccache.Manifest] = speccache.capture,
    ) -> None:
        self.work, self.scale, self.sglang = work, scale, sglang
        self.target, self.capture = target, capture
        work.mkdir(parents=True, exist_ok=True)
        rows = [
            row
            for row in map(json.loads, data.read_bytes().strip().splitlines())
            if len(row["messages"]) == 2 and len(row["messages"][0]["content"]) <= PROMPT_CHARACTERS
        ]
        rows = list({row["messages"][0]["content"]: row for row in rows}.values())
        needed = max(
            self.scaled(PROMPTS[name]) + self.scaled(PROMPTS[f"{name}-held-out"])
            for name in ("states", "policy")
        )
        if len(rows) < needed:
            raise SystemExit(f"{data} has {len(rows)} short single-turn rows, and needs {needed}.")
        given = {"data": file_sha256(data), "scale": scale}
        if not given.items() <= self.once("study", lambda: given).items():
            raise SystemExit(f"{work} holds a run on other --data or --scale. Give a new --work.")
        for name, count in PROMPTS.items():
            if name.endswith("held-out"):
                chosen = rows[::-1][: self.scaled(count)]
            else:  # Prompts of a length generate together with little padding.
                chosen = sorted(
                    rows[: self.scaled(count)], key=lambda row: len(row["messages"][0]["content"])
                )
            path, text = work / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in chosen)
            if not path.exists() or path.read_text() != text:  # Another process may be reading it.
                path.write_text(text)

    def once(self, name: str, run: Callable[[], Result]) -> Result:
        path = self.work / f"{name}.json"
        with FileLock(f"{path}.lock"):  # Several processes may share --work.
            if not path.exists():
                started = time.process_time()
                result = run() | {"cpu_seconds": time.process_time() - started}
                path.with_suffix(".partial").write_text(json.dumps(result))
                path.with_suffix(".partial").replace(path)
                print(f"{name}: {result['cpu_seconds']:.0f} CPU seconds", file=sys.stderr)
        return dict(json.loads(path.read_text()))

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def cache(self, name: str) -> Path:
        """The target's own answers to the prompts of that name."""
        settings = (
            {"layers": LAYERS[self.target], "temperature": 0}
            if name.startswith("states")
            else {"fields": "topk", **vars(SAMPLED)}
        )
        settings |= {"model": LARGER_TARGET if name.startswith("policy") else self.target}
        settings |= {"data": self.work / f"{name}.jsonl", "out": self.work / name, "dtype": "fp32"}
        settings |= {"generate": True, "max_new_tokens": NEW_TOKENS + LONGEST_BLOCK}
        settings |= {"device": "cpu", "engine_options": {"decode_tokens": 6144}}
        self.once(name, lambda: {"digest": self.capture(**settings).digest})
        return self.work / name

    def train(self, name: str, example: str, cache: Path, **more: Any) -> Result:
        """Train the example's draft, and replay it on the held-out answers."""
        values, out = read_example(example), self.work / name
        values |= dict.fromkeys(("max_steps", "decay_steps"), self.scaled(values["max_steps"]))
        values |= {"cache": cache, "out": out, "device": "cpu", "save_every": 10**9} | more
        # A compressed copy, such as states-compact, is measured on its source's prompts.
        held_out = self.cache(f"{cache.name.partition('-')[0]}-held-out")

        def run() -> Result:
            shutil.rmtree(out, ignore_errors=True)  # A resumed run would give a wrong timing.
            report = train(TrainSettings.parse(values))
            (out / "checkpoint.pt").unlink()
            return report

        def measure() -> Result:
            settings = EvaluateSettings(
                draft=out, cache=held_out, limit=10**9, max_new_tokens=NEW_TOKENS, device="cpu"
            )
            answers = cache_evaluation.evaluate(settings)["answers"]
            return {"counts": [answer["counts"] for answer in answers]}

        return self.once(name, run) | {"counts": self.once(f"{name}-replay", measure)["counts"]}

    def decode(self, name: str) -> Result:
        settings = EvaluateSettings(
            draft=self.work / name,
            data=self.work / "states-held-out.jsonl",
            limit=self.scaled(DECODED_PROMPTS),
            max_new_tokens=NEW_TOKENS,
            device="cpu",
        )
        return self.once(f"{name}-evaluate", lambda: evaluate(settings))


def read_example(name: str) -> Result:
    return load_config(REPOSITORY / "examples" / "drafts" / f"smollm2-{name}.yaml", TrainSettings)


def accept_length(run: Result) -> tuple[float, np.ndarray]:
    """Return the accepted length, and each prompt's share of its error."""
    counts = np.array(run["counts"])
    tokens, steps = counts.sum(1), counts[:, 0]
    length = tokens.sum() / steps.sum()
    return length, (tokens - length * steps) / steps.mean()


def with_error(value: float, samples: np.ndarray, sign: str = "") -> str:
    return f"{value:{sign}.3f} ± {samples.std(ddof=1) / len(samples) ** 0.5:.3f}"


def compare_with_start(
    study: Study, example: str, cache: Path, name: str = "", **more: Any
) -> tuple[Result, float]:
    """Return the trained run, and its gain in standard errors."""
    name = name or example
    run = study.train(name, example, cache, **more)
    start = study.train(f"{name}-start", example, cache, max_steps=0, **more)
    (after, errors), (before, errors_before) = accept_length(run), accept_length(start)
    totals, paired = np.sum(run["counts"], 0), errors - errors_before
    print(
        f"{name}: {run['step']} steps, {run['cpu_seconds'] / 60:.1f} CPU minutes, "
        f"{run['data_wait_share']:.2%} waiting for data. On {len(errors)} prompts: accepted length "
        f"{with_error(after, errors)}, untrained {with_error(before, errors_before)}, gain "
        f"{with_error(after - before, paired, '+')}; by position "
        + " ".join(f"{share:.3f}" for share in totals[1:] / totals[0])
    )
    return run, (after - before) / (paired.std(ddof=1) / len(paired) ** 0.5 or np.inf)


def show_attached(study: Study, algorithm: str) -> bool:
    run, _ = compare_with_start(study, algorithm, study.cache("states"))
    decoded = study.decode(algorithm)
    equal = sum(
        all(sum(n >= least for n in answer["accepted"]) == c for least, c in enumerate(counts))
        for answer, counts in zip(decoded["answers"], run["counts"], strict=False)
    )
    print(
        f"{algorithm}: `evaluate` has the replay's counts on {equal} of {decoded['prompts']} "
        f"prompts, with {decoded['mismatches']} mismatches and {decoded['near_ties']} near-ties."
    )
    is_sound = equal == decoded["prompts"] and not decoded["mismatches"]
    return is_sound and accept_length(run)[0] >= LEAST_LENGTH


def show_external(study: Study) -> bool:
    return compare_with_start(study, "external", study.cache("policy"))[1] > 2


def show_swapped(study: Study) -> bool:
    """The baseline has the same architecture and training, but starts from random weights."""
    source, random_start = read_example("swapped")["draft_model"], study.work / "random-model"

    def save_random() -> Result:
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(source)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(random_start)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(random_start)
        return {}

    study.once(random_start.name, save_random)
    cache = study.cache("swap")
    swapped, gain = compare_with_start(study, "swapped", cache)
    baseline, _ = compare_with_start(study, "swapped", cache, "random", draft_model=random_start)
    return gain > 2 and accept_length(swapped)[0] > accept_length(baseline)[0]


def show_served(study: Study) -> bool:
    if study.sglang is None:
        print("SGLang: not run. Name its environment with --sglang.")
        return True
    study.train("eagle3", "eagle3", study.cache("states"))
    own = study.decode("eagle3")

    def serve() -> Result:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        server = ["python", LAUNCHER, "--port", port, "--model-path", TARGET, "--dtype", "float32"]
        server += ["--speculative-algorithm", "EAGLE3"]
        server += ["--speculative-draft-model-path", study.work / "eagle3"]
        client = [sys.executable, "-m", "speccache", "benchmark", "--json"]
        client += ["--url", f"http://127.0.0.1:{port}", "--limit", own["prompts"]]
        client += ["--data", study.work / "states-held-out.jsonl", "--max-new-tokens", NEW_TOKENS]
        with serving(shlex.join(map(str, server)), study.sglang, study.work / "sglang.log"):
            return dict(json.loads(subprocess.check_output(list(map(str, client)))))

    served = study.once("eagle3-served", serve)
    for name, result in (("evaluate", own), ("benchmark", served)):
        print(
            f"SGLang: `{name}` gives {result['accept_length']:.4f} in {result['verify_steps']} "
            f"steps on {own['prompts']} prompts; by position "
            + " ".join(f"{share:.3f}" for share in result["acceptance_by_position"])
        )
    return abs(served["accept_length"] - own["accept_length"]) <= SERVED_TOLERANCE


PARTS: dict[str, Callable[[Study], bool]] = {
    "eagle3": lambda study: show_attached(study, "eagle3"),
    "dspark": lambda study: show_attached(study, "dspark"),
    "external": show_external,
    "swapped": show_swapped,
    "sglang": show_served,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="JSON lines with `messages`.")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--sglang", type=Path, help="The environment of `make test-sglang`.")
    parser.add_argument("--scale", type=float, default=1, help="Of the prompts and the steps.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    study = Study(arguments.data, arguments.work.absolute(), arguments.scale, arguments.sglang)
    if missed := [part for part in arguments.only if not PARTS[part](study)]:
        print(f"Missed: {', '.join(missed)}.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())

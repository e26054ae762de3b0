"""Peak memory and time of the dense losses, forward and backward, beside the plain formulas.

    python benchmarks/objectives.py [--tokens 4096] [--vocabulary 150000] [--width 128]

Each figure comes from a process of its own. With the defaults, the plain formulas need 11 GB.
Exits with 1 if a loss takes over a quarter of their peak, or differs from them.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from measuring import in_new_process, peak_bytes

import speccache
from speccache.plugin import HeadInfo, TargetInfo
from speccache_objectives import DenseLoss

# The gradient of TVD jumps where p = q, so rounding alone can flip a few of its entries.
MAX_ERRORS = {"soft_ce": 1e-5, "kl": 1e-5, "tvd": 5e-3}
MAX_PEAK_RATIO = 0.25
LONGER = 4


@dataclass
class Result:
    peak: int
    seconds: float
    #: The loss, and its gradients for the draft's states and head.
    values: list[np.ndarray]


def write_cache(folder: Path, tokens: int, vocabulary: int, width: int) -> None:
    """Write `LONGER` samples in which every token is supervised."""
    torch.manual_seed(0)
    weight = torch.randn(vocabulary, width) * 3 / width**0.5
    recipe = speccache.Recipe(
        [speccache.Field(name="last_hidden", dtype="float32", shape=(width,))],
        identity={},
        target=TargetInfo(
            model_type="random", num_layers=1, hidden_size=width, vocab_size=vocabulary
        ),
        head_bytes=weight.nbytes,
    )
    prompts = [
        speccache.Prompt(str(number), ids, np.ones(tokens, bool))
        for number, ids in enumerate(torch.randint(vocabulary, (LONGER, tokens)).numpy())
    ]
    with speccache.Writer(folder, prompts, recipe) as writer:
        writer.write_head(speccache.Head(HeadInfo(num_logits=vocabulary), weight, weight))
        for batch in writer.batches():
            for prompt in batch:
                writer.write(prompt, {"last_hidden": torch.randn(tokens, width)})


def plain_loss(kind: str, draft: Callable[[], torch.Tensor], log_p: torch.Tensor) -> torch.Tensor:
    """The unchunked formula. It works in place where it can, so as to be a fair baseline."""
    rows = log_p.shape[:-1].numel()
    if kind == "tvd":
        return (draft().softmax(-1) - log_p.exp_()).norm(1, dim=-1).sum() / (2 * rows)
    entropy = -(log_p.exp() * log_p).sum() if kind == "kl" else 0
    return (-(log_p.exp_() * draft().log_softmax(-1)).sum() - entropy) / rows


def measure(folder: Path, kind: str, chunked: bool, num_samples: int, device: str) -> Result:
    dataset = speccache.Dataset(folder)
    samples = [dataset[number] for number in range(num_samples)]
    batch = {name: values.to(device) for name, values in speccache.collate(samples).items()}
    torch.manual_seed(1)
    states = torch.randn_like(batch["last_hidden"], requires_grad=True)
    head = torch.nn.Linear(*reversed(dataset.head.weight.shape), bias=False, device=device)

    start = clock(device)
    if chunked:
        loss = DenseLoss(dataset, kind)(states, batch, head=head).loss
    else:
        loss = plain_loss(
            kind,
            lambda: head(states[:, :-1]),
            dataset.logits(batch["last_hidden"][:, :-1]).log_softmax(-1),
        )
    loss.backward()
    seconds = clock(device) - start
    values = [tensor.detach().cpu().numpy() for tensor in (loss, states.grad, head.weight.grad)]
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak_bytes()
    return Result(peak, seconds, values)


def clock(device: str) -> float:
    """CPU time, which other load on the machine hardly moves; on a GPU, wall time."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=150_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    passed = True
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "cache")
        in_new_process(write_cache, folder, options.tokens, options.vocabulary, options.width)
        for kind, max_error in MAX_ERRORS.items():
            plain, ours = (
                in_new_process(measure, folder, kind, chunked, 1, options.device)
                for chunked in (False, True)
            )
            errors = [
                np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
                for got, wanted in zip(ours.values, plain.values, strict=True)
            ]
            passed &= ours.peak <= MAX_PEAK_RATIO * plain.peak
            passed &= all(error <= max_error for error in errors)
            print(
                f"{kind:8} peak {ours.peak / 1e9:.2f} of {plain.peak / 1e9:.2f} GB "
                f"({ours.peak / plain.peak:.2f}x), time {ours.seconds:.1f} of "
                f"{plain.seconds:.1f} s ({ours.seconds / plain.seconds:.2f}x), relative error "
                f"{errors[0]:.0e} in the loss and {max(errors[1:]):.0e} in the gradients",
                flush=True,
            )
        longer = in_new_process(measure, folder, kind, True, LONGER, options.device)
        print(
            f"{kind:8} peak {longer.peak / 1e9:.2f} GB with {LONGER} times the tokens "
            f"({longer.peak / ours.peak:.2f}x)"
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

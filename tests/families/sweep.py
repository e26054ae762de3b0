"""Captures a tiny model of each decoder family in every mode, and compares the results.

`python -m tests.families.sweep` runs all families and writes the table of docs/families.md.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import speccache
from tests.families.tiny import LAYERS, auto_class, families, save_tiny
from tests.support.caches import REPOSITORY, files_of
from tests.support.models import save_rows
from tests.support.ranks import capture_on_ranks

PAGE = REPOSITORY / "docs/families.md"
TABLE_HEAD = (
    "| Model type | Plain | `--fsdp` | `--ep` | `--stream-layers` |\n|---|---|---|---|---|\n"
)
# The longest passes the tiny sliding windows and chunks.
SAMPLES = [list(range(5, 45)), list(range(200, 100, -9)), [7, 9, 11]]
# A refusal that names a setting is tried again with it.
REMEDIES = {
    "store_head=false": {"engine_options": {"store_head": False}},
    "--dtype float32": {"dtype": "float32"},
    "--fields last": {"fields": "last", "layers": None},
}
# Their hidden_states begin with the first layer's output.
_NO_EMBEDDING_STATE = {"falcon_mamba", "mamba", "rwkv"}
_OTHER_FILES = "WRONG: other files"
# The table's short form of each refusal, by words of its message.
REASONS = {
    "model. Give a causal language model": "not a causal model",
    "depends on later tokens": "not a causal model",
    "one final state for each token": "not a causal model",
    "does not give a type, a depth": "no single depth or width",
    "no list of decoder layers": "layers do not each run once",
    "cannot run on tokens alone": "needs more than tokens",
    "lacks its LM head": "no LM head of its width",
    "layers share weights": "layers share weights",
    "rescales its weights": "it changes its weights",
    "no experts that are chosen by id": "no routed experts",
    "no expert parallelism": "no plan in transformers",
}


def sweep_family(family, folder):
    """Return the family's cells. One that begins with WRONG is a fault of ours."""
    model = save_tiny(folder / "model", family)
    rows = [{"input_ids": ids, "loss_mask": [1] * len(ids)} for ids in SAMPLES]
    job = {"model": model, "data": save_rows(folder / "rows.jsonl", rows), "device": "cpu"}
    job |= {"layers": f"-1,0,1,{LAYERS - 2}", "shard_tokens": 1, "stall_timeout": 60}
    notes = []
    while (outcome := _capture(out=(plain := folder / f"plain{len(notes)}"), **job)) != "done":
        remedy = next((name for name in REMEDIES if name in outcome and name not in notes), None)
        if remedy is None:
            return [_refusal(outcome), "", "", ""]
        notes.append(remedy)
        job |= REMEDIES[remedy]
    first = _against_own_forward(model, plain, job.get("dtype", "bfloat16"))
    first += "".join(f", with `{note}`" for note in notes)

    def cell(name, capture, **mode):
        outcome = capture(out=folder / name, **job, **mode)
        if outcome != "done":
            return _refusal(outcome)
        return "equal" if files_of(folder / name) == files_of(plain) else _OTHER_FILES

    with_ep = cell("ep", _capture_on_two_ranks, fsdp=2, ep=2)
    if with_ep == _OTHER_FILES and _ep_differs_by_rounding(folder, job):
        with_ep = "equal within rounding"
    return [
        first,
        cell("fsdp", _capture_on_two_ranks, fsdp=2),
        with_ep,
        cell("streamed", _capture, stream_layers=True),
    ]


def _ep_differs_by_rounding(folder, job):
    """An expert multiplies all ranks' rows at once. In float32, such rounding all but vanishes."""
    job = job | {"dtype": "float32"}
    speccache.capture(out=folder / "plain32", **job)
    assert _capture_on_two_ranks(out=folder / "ep32", fsdp=2, ep=2, **job) == "done"
    pairs = zip(*(speccache.Dataset(folder / name) for name in ("plain32", "ep32")), strict=True)
    return all(
        ((ours[name] - plain[name]).norm(dim=-1) <= 1e-5 * plain[name].norm(dim=-1)).all()
        for plain, ours in pairs
        for name in {"aux_hidden", "last_hidden"} & plain.keys()
    )


def _capture(**job):
    try:
        speccache.capture(**job)
    except speccache.SpeccacheError as error:
        return str(error)
    return "done"


def _capture_on_two_ranks(**job):
    # Most families have no experts, which needs no ranks to find out.
    try:
        speccache.Capture(speccache.CaptureSettings.parse(job | {"dry_run": True}))
    except speccache.SpeccacheError as error:
        return str(error)
    outcomes = capture_on_ranks(2, timeout=60, **job)
    return min(outcomes, key=lambda outcome: (outcome == "done", "nother rank" in outcome))


def _refusal(message):
    reason = next((short for words, short in REASONS.items() if words in message), None)
    if reason is None or "Traceback" in message:
        return f"WRONG: {message[-900:]!r}"
    return f"refused: {reason}"


@torch.no_grad()
def _against_own_forward(folder, cache, dtype):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = auto_class(config).from_pretrained(folder, dtype=getattr(torch, dtype))
    dataset = speccache.Dataset(cache)
    if len(dataset) != len(SAMPLES):
        return "WRONG: samples were rejected"
    for ids, sample in zip(SAMPLES, dataset, strict=True):
        output = model(input_ids=torch.tensor([ids]), output_hidden_states=True, use_cache=False)
        states = [
            state[0].mean(1) if state.ndim == 4 else state[0] for state in output.hidden_states
        ]
        if len(states) == LAYERS + 1 and config.model_type in _NO_EMBEDDING_STATE:
            states.insert(0, model.get_input_embeddings()(torch.tensor(ids)))
        pairs = {}
        if "aux_hidden" in sample:
            pairs["layers"] = sample["aux_hidden"], torch.stack(states[:LAYERS], 1)
        if dataset.manifest.head:
            pairs["logits"] = dataset.logits(sample["last_hidden"]), output.logits[0]
        else:
            pairs["final states"] = sample["last_hidden"], states[-1]
        for name, (ours, theirs) in pairs.items():
            if torch.equal(ours, theirs.to(ours.dtype)):
                continue
            error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
            # A cache's head works in the states' dtype, where some families use float32.
            if (
                name != "logits"
                or theirs.dtype == ours.dtype
                or error > torch.finfo(ours.dtype).eps
            ):
                return f"WRONG: other {name} ({error:.1e})"
    return "equal"


def table(results):
    """Families with the same cells share a row."""
    rows = {}
    for family, cells in sorted(results.items()):
        rows.setdefault(tuple(cells), []).append(f"`{family}`")
    lines = (f"| {', '.join(rows[cells])} | {' | '.join(cells)} |\n" for cells in sorted(rows))
    return TABLE_HEAD + "".join(lines)


def documented():
    """Return each family's cells as the manual has them."""
    rows = [
        line[2:-2].split(" | ") for line in PAGE.read_text().partition(TABLE_HEAD)[2].split("\n")
    ]
    return {name.strip("`"): cells for names, *cells in rows if cells for name in names.split(", ")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="Only these. The other rows stay.")
    chosen = parser.parse_args().families
    results = documented() if chosen else {}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for family in chosen or families():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                results[family] = sweep_family(family, Path(scratch))
            except Exception as error:  # One family must not cost the others' results.
                results[family] = [f"WRONG: {error!r}", "", "", ""]
        print(family, json.dumps(results[family]), flush=True)
        gc.freeze()  # Or each collection would walk all the families' modules so far.
    PAGE.write_text(PAGE.read_text().partition(TABLE_HEAD)[0] + table(results))
    sys.exit(any("WRONG" in cell for cells in results.values() for cell in cells))


if __name__ == "__main__":
    main()

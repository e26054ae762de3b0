"""Measures a draft's accepted length on a cache's held-out responses, without the target."""

from typing import Any

import numpy as np
import torch

from speccache import Reporter, UsageError
from speccache_draft.data import open_cache
from speccache_draft.folder import read_record
from speccache_draft.model import cast_states
from speccache_draft.ranks import choose_device
from speccache_draft.replay import Replay, summarize
from speccache_draft.settings import EvaluateSettings
from speccache_draft.trained import MAY_BE_SCORED, load_draft, warn_of_changes
from speccache_draft.unseen import unseen_samples
from speccache_topk import Policy

_DTYPES = ("bfloat16", "float16", "float32")
_REMEDIES = {"weights": "Check --cache."} | dict.fromkeys(
    ("chat_template", "template_options", "template_date"), MAY_BE_SCORED
)


def evaluate(settings: EvaluateSettings, reporter: Reporter | None = None) -> dict[str, Any]:
    """Replay `settings.cache` with `settings.draft`, and return what `--json` prints."""
    assert settings.cache is not None
    if settings.dtype not in (None, *_DTYPES):
        raise UsageError(f"--dtype {settings.dtype} is none of {', '.join(_DTYPES)}.")
    reporter, record = reporter or Reporter(), read_record(settings.draft)
    device, cache = choose_device(settings.device), open_cache(settings.cache)
    embedding = torch.empty(0)
    if record and record.settings.algorithm != "external":
        if not (cache.layers and cache.manifest.head):
            raise UsageError(
                f"This draft needs aux_hidden and the target's embedding, and {settings.cache} "
                "lacks one of them. Capture with --fields aux,last, or give --data instead."
            )
        embedding = cache.head.embedding
    stated = [plan.identity for plan in cache.manifest.plans if "weights" in plan.identity]
    if record and stated:
        remedies = {name: text for name, text in _REMEDIES.items() if name in stated[0]}
        warn_of_changes(record, stated[0], remedies, reporter)
    draft = load_draft(settings, record, embedding, cache.tokenizer_json)
    dtype = getattr(torch, settings.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    draft.move_to(device, dtype).eval()

    policy = Policy(settings.top_k, temperature=settings.temperature, top_p=settings.top_p)
    replay = Replay(draft, cache, policy if "temperature" in settings.model_fields_set else None)
    if not replay.is_exact:
        reporter.warn(
            "The figures are an estimate, because the cache's responses were not generated with "
            "these sampling settings. To measure them, give --data, or a cache from "
            "`capture --generate` with the same settings."
        )
    answers = []
    for index, loss_mask in unseen_samples(cache, record, settings.limit, reporter):
        sample = replay.dataset[index] | {"loss_mask": loss_mask}
        sample = {name: values.to(device) for name, values in sample.items()}
        counts = replay.count(cast_states(sample, dtype), settings.max_new_tokens)
        answers.append({"id": cache.ids[index], "counts": counts.tolist()})
        reporter.progress("Replaying", len(answers), None, "samples")
    if not (totals := np.sum([answer["counts"] for answer in answers], 0)).any():
        raise UsageError("Every answer ended with its first token. Give another --cache.")
    return summarize(totals) | {
        "prompts": len(answers),
        "near_ties": None,
        "mismatches": None,
        "answers": answers,
        "policy": vars(replay.policy),
        "exact": replay.is_exact,
    }

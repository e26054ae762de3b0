"""Measures a draft's accepted length by speculative decoding on held-out prompts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speccache import CaptureSettings, Reporter, UsageError
from speccache_draft.decoding import DecodingTarget, Verifier, speculate
from speccache_draft.folder import RECORD, CachePlan, TrainingRecord, read_record
from speccache_draft.model import DraftModel
from speccache_draft.ranks import choose_device
from speccache_draft.settings import EvaluateSettings
from speccache_draft.trained import MAY_BE_SCORED, load_draft, warn_of_changes
from speccache_draft.unseen import unseen_prompts
from speccache_forward import load_target, make_producer
from speccache_prompts import make_source
from speccache_topk import Policy

#: Two logits are a near-tie within this many of their dtype's rounding steps, or this distance.
_TIE_STEPS, _TIE_FLOOR = 4, 1e-3
_REMEDIES = {
    "weights": "Check --model and --revision.",
    "chat_template": "Check --chat-template.",
    "template_options": "These prompts have its first capture's.",
    "template_date": MAY_BE_SCORED,
}


def evaluate(settings: EvaluateSettings, reporter: Reporter | None = None) -> dict[str, Any]:
    """Decode prompts with the target and `settings.draft`, and return what `--json` prints."""
    is_greedy = settings.temperature == 0
    reporter, record = reporter or Reporter(), read_record(settings.draft)
    device = choose_device(settings.device)
    capture = _target_settings(settings, record, device)
    recipe = make_producer(capture).recipe
    assert recipe.target is not None
    context = recipe.target.context_length
    source = make_source(capture.model_copy(update={"max_length": context}), recipe.target)
    identity = {**recipe.identity, **source.identify(record.target_plan.identity if record else {})}
    if record:
        warn_of_changes(record, identity, _REMEDIES, reporter)
    prompts = unseen_prompts(source, identity, record, settings.limit, reporter)

    model, layers = load_target(capture)
    embedding = model.get_input_embeddings().weight
    draft = load_draft(settings, record, embedding, source.tokenizer_json())
    _check_draft(draft, len(layers))
    draft.move_to(device, embedding.dtype).eval()
    target = DecodingTarget(model, layers, draft.target_layers)
    draft_tokens = draft.draft_tokens
    top_k = 1 if is_greedy else settings.top_k
    policy = Policy(top_k, temperature=settings.temperature, top_p=settings.top_p)
    generator = torch.Generator(device).manual_seed(settings.sampling_seed)
    verifier = Verifier(policy, len(embedding), generator)

    answers, accepted, near_ties, mismatches = [], [], 0, 0
    for done, prompt in enumerate(prompts, 1):
        ids = torch.tensor(prompt.input_ids, dtype=torch.int64, device=device)
        # The last step's drafted tokens need room in the context too.
        room = max(1, context - len(ids) - draft_tokens) if context else prompt.max_new_tokens
        answer = speculate(
            target,
            draft,
            verifier,
            ids,
            draft_tokens=draft_tokens,
            max_new_tokens=min(room, prompt.max_new_tokens),
            stop_ids=source.tokenizer.eos_ids if source.tokenizer else (),
        )
        answers.append({"id": prompt.id, **vars(answer)})
        accepted += answer.accepted
        if is_greedy:
            ties, wrong = count_deviations(model, ids, ids.new_tensor(answer.token_ids))
            near_ties, mismatches = near_ties + ties, mismatches + wrong
        reporter.progress("Decoding", done, len(prompts), "prompts")
    if not accepted:
        raise UsageError("Every answer ended with its first token. Give other --data.")
    return {
        "accept_length": 1 + sum(accepted) / len(accepted),
        "acceptance_by_position": [
            sum(count > position for count in accepted) / len(accepted)
            for position in range(draft_tokens)
        ],
        "verify_steps": len(accepted),
        "prompts": len(prompts),
        "near_ties": near_ties if is_greedy else None,
        "mismatches": mismatches if is_greedy else None,
        "answers": answers,
    }


@torch.inference_mode()
def count_deviations(model: Any, prompt: Tensor, answer: Tensor) -> tuple[int, int]:
    """Count tokens that one plain forward would not choose: the near-ties, and the others."""
    text = torch.cat([prompt, answer[:-1]])[None]
    output = model(input_ids=text, use_cache=False, logits_to_keep=len(answer))
    logits = output.logits[0, -len(answer) :].float()
    best, best_ids = logits.max(-1)
    gaps = best - logits.gather(1, answer[:, None])[:, 0]
    rounding = _TIE_STEPS * torch.finfo(model.dtype).eps * best.abs()
    wrong = int((gaps > rounding.clamp(min=_TIE_FLOOR)).sum())
    return int((best_ids != answer).sum()) - wrong, wrong


def _target_settings(
    settings: EvaluateSettings, record: TrainingRecord | None, device: torch.device
) -> CaptureSettings:
    """The target and its prompts are those of a `capture --generate` that writes nothing."""
    plan = record.target_plan if record else CachePlan()
    if not (model := settings.model or plan.origin.get("model")):
        if not Path(settings.draft).is_dir():
            raise UsageError(
                f"--draft {settings.draft} is no folder. Give the --out of `speccache train`, or "
                "for a model on the hub name its target with --model."
            )
        cause = "its cache names no target" if record else f"it has no {RECORD}"
        raise UsageError(
            f"The target of --draft {settings.draft} is unknown: {cause}. Check the path, or name "
            "the target with --model."
        )
    revision = None if settings.model else plan.origin.get("revision")
    # A copy of a merged cache lists the values on which its plans differed.
    options = plan.identity.get("template_options")
    shared = {"data", "split", "max_new_tokens", "trust_remote_code", "chat_template"}
    return CaptureSettings.parse(
        settings.model_dump(include=shared)
        | {
            "model": model,
            "revision": settings.revision or revision,
            "template_options": options if isinstance(options, dict) else {},
            "dtype": settings.dtype or ("float32" if device.type == "cpu" else None),
            "device": str(device),
            "fields": "last",
            "generate": True,
            "workers": 1,
            "out": "unused",
        }
    )


def _check_draft(draft: DraftModel, depth: int) -> None:
    if any(isinstance(layer, int) and layer >= depth for layer in draft.target_layers):
        raise UsageError(
            f"The draft reads layers {list(draft.target_layers)}, and the target has {depth}. "
            "Check --model."
        )

"""Loads a trained draft for an evaluation, and checks it against the target at hand."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from speccache import Reporter, UsageError
from speccache.plugin import require_extra
from speccache_draft.algorithms import ATTACHED
from speccache_draft.blocks import BlockDraft
from speccache_draft.dspark import DSpark
from speccache_draft.folder import TrainingRecord
from speccache_draft.model import DraftModel
from speccache_draft.settings import EvaluateSettings

_CHANGES = {
    "weights": "other weights of the target",
    "chat_template": "another chat template",
    "template_options": "other template options",
    "template_date": "another date in the chat template",
}
MAY_BE_SCORED = "Prompts that it saw in that form are not recognised, and may be scored."


def load_draft(
    settings: EvaluateSettings,
    record: TrainingRecord | None,
    embedding: Tensor,
    tokenizer_json: str | None,
) -> DraftModel:
    """`embedding` and `tokenizer_json` are the target's."""
    draft: DraftModel
    if record and record.settings.algorithm in ATTACHED:
        draft = ATTACHED[record.settings.algorithm].load(settings.draft, embedding)
    else:
        require_extra("capture", "Evaluating an external draft")
        from speccache_draft.external import External

        draft = External.load(settings.draft, embedding)
        own = draft.tokenizer.get_vocab()
        if tokenizer_json and Tokenizer.from_str(tokenizer_json).get_vocab() != own:
            raise UsageError(
                "The draft's tokenizer is not the target's. Check --draft and "
                f"{'--cache' if settings.cache else '--model'}, or train it with --swap-vocabulary."
            )
    if isinstance(draft, BlockDraft) and (settings.draft_tokens or 0) > draft.draft_tokens:
        raise UsageError(f"This draft's block gives {draft.draft_tokens}. Lower --draft-tokens.")
    draft.draft_tokens = settings.draft_tokens or draft.draft_tokens
    if isinstance(draft, DSpark):
        draft.min_confidence = settings.confidence
    elif settings.confidence:
        raise UsageError("Only a dspark draft has a confidence head. Leave out --confidence.")
    return draft


def warn_of_changes(
    record: TrainingRecord,
    identity: Mapping[str, Any],
    remedies: Mapping[str, str],
    reporter: Reporter,
) -> None:
    """Compare those members of the identity that have a remedy."""
    for name, remedy in remedies.items():
        stated = [plan.identity[name] for plan in record.plans if name in plan.identity]
        if changed := sum(value != identity.get(name) for value in stated):
            part = "" if changed == len(stated) else " in part"
            reporter.warn(
                f"The draft was trained{part} with {_CHANGES[name]}, which may lower acceptance. "
                + remedy
            )

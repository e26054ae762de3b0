"""Conversations to token ids and loss masks, by the target's own chat template."""

from speccache import CaptureSettings
from speccache.plugin import PromptSource, TargetInfo
from speccache_prompts.source import ConversationSource

__all__ = ["make_source"]


def make_source(settings: CaptureSettings, target: TargetInfo) -> PromptSource:
    """Load the tokenizer and find the data. Reads no rows and no weights."""
    return ConversationSource(settings, target)

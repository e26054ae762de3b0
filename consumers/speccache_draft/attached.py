"""The base of the drafts that use the target's hidden states, embedding and LM head."""

import json
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from speccache import Dataset, Draft, UsageError, check_fit
from speccache.plugin import HeadInfo, read_text
from speccache_draft.config import DraftConfig
from speccache_draft.data import TrainingData
from speccache_draft.layers import rms_norm
from speccache_draft.model import DraftModel, Objective
from speccache_draft.settings import TrainSettings
from speccache_objectives import DenseLoss, DraftVocabulary, real_vocab_size

# Engines take it from the target, so it is not saved.
_EMBEDDING = "embed_tokens.weight"


class AttachedDraft(DraftModel):
    fields = ("aux_hidden", "last_hidden")
    config_class: ClassVar[type[DraftConfig]]
    loss_kind: ClassVar[Literal["soft_ce", "tvd"]]
    d2t: Tensor
    t2d: Tensor

    def __init__(self, config: Any, embedding: Tensor) -> None:
        super().__init__()
        self.config = config
        self.target_layers = config.target_layer_ids
        width, size = config.hidden_size, config.draft_vocab_size
        self.embed_tokens = nn.Embedding.from_pretrained(embedding, freeze=True)
        self.fc = nn.Linear(len(self.target_layers) * width, width, bias=False)
        self.norm = rms_norm(config)
        self.lm_head = nn.Linear(width, size, bias=False).requires_grad_(False)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.int64))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < size)

    @classmethod
    def from_config(cls, config: DraftConfig, settings: TrainSettings, data: TrainingData) -> Self:
        needs = Draft(
            layers=config.target_layer_ids, mask_token_id=getattr(config, "mask_token_id", None)
        )
        for cache in data.caches:
            check_fit(cache.select(()), needs)
        head = data.first.head
        draft = cls(config, head.embedding)
        if settings.draft_vocab_size:
            vocabulary = DraftVocabulary.from_cache(
                data.for_vocabulary, settings.draft_vocab_size, weights=data.weights
            )
            draft.d2t, draft.t2d = vocabulary.d2t, vocabulary.t2d
        draft.lm_head.weight.copy_(head.weight[draft.token_ids()]).mul_(head_scale(head.info))
        return draft

    def token_ids(self) -> Tensor:
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def objective(self, settings: TrainSettings, dataset: Dataset) -> Objective:
        is_whole = len(self.d2t) == real_vocab_size(dataset.manifest)
        vocabulary = None if is_whole else DraftVocabulary.from_maps(self.d2t, self.t2d)
        return DenseLoss(
            dataset, self.loss_kind, vocabulary=vocabulary, chunk_tokens=settings.chunk_tokens
        )

    def weights(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.state_dict().items() if name != _EMBEDDING}

    def save(self, folder: Path) -> None:
        save_checkpoint(folder, self.config.model_dump(), self.weights())

    @classmethod
    def load(cls, folder: str, embedding: Tensor) -> Self:
        stored = cls.read(folder)
        if (shape := tuple(stored.embed_tokens.weight.shape)) != embedding.shape:
            raise UsageError(
                f"{folder} is for a target whose embedding is {shape}, and this one's is "
                f"{tuple(embedding.shape)}. Check --model or --cache."
            )
        draft = cls(stored.config, embedding)
        draft.load_state_dict(stored.weights() | {_EMBEDDING: embedding})
        return draft

    @classmethod
    def read(cls, folder: str) -> Self:
        """Return a saved draft with its weights as they are stored, and an empty embedding."""
        try:
            text = read_text(Path(folder, "config.json"), what="draft's config")
            config = cls.config_class.model_validate_json(text)
            with torch.device("meta"):
                embedding = torch.empty(config.vocab_size, config.hidden_size)
                draft = cls(config, embedding)
            weights = load_file(Path(folder, "model.safetensors"))
            draft.load_state_dict(weights | {_EMBEDDING: embedding}, assign=True)
        except (ValidationError, SafetensorError, RuntimeError, FileNotFoundError) as error:
            raise UsageError(
                f"{folder} does not hold a whole draft: {error}\nRun its `speccache train` again, "
                "which writes it anew from the checkpoint."
            ) from None
        return draft


def head_scale(info: HeadInfo) -> float:
    """The factor of the target's logits, which a draft's copy of the head includes."""
    return info.logit_multiplier / info.logit_divisor / info.hidden_divisor


def save_checkpoint(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

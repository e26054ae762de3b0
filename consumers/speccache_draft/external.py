"""An ordinary language model as a draft, moved towards the target's cached policy."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from speccache import Dataset, PreflightError, UsageError
from speccache_draft.data import TrainingData
from speccache_draft.decoding import Continuation
from speccache_draft.model import Batch, Drafted, DraftModel, Draw, Loss, Objective
from speccache_draft.settings import TrainSettings
from speccache_draft.swapping import rebuild_rows, swap_vocabulary
from speccache_objectives import SparseTVD, check_tokenizer


class External(DraftModel):
    fields = ("topk",)
    draft_tokens = 4

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers.logging.disable_progress_bar()
        try:
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                use_kernels=False,  # On a GPU it would download code.
                output_loading_info=True,
            )
        except Exception as error:  # It raises the errors of all that it calls.
            raise UsageError(
                f"Cannot load the draft {name}: {' '.join(str(error).split())[:300]} Give a folder "
                "or a hub name of a causal language model, with its tokenizer."
            ) from None
        self.model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise UsageError(f"The draft {name} lacks {missing[0]}. Give a whole checkpoint.")
        self.context: int | None = getattr(self.model.config, "max_position_embeddings", None)
        for weight in self.parameters():
            # Off the file's map, where a product's last bits depend on the weight's alignment.
            weight.data = weight.data.clone()

    @classmethod
    def create(cls, settings: TrainSettings, data: TrainingData) -> Self:
        if settings.draft_model is None:
            raise UsageError(
                "--algorithm external needs --draft-model: a small model with the target's "
                "tokenizer, or with --swap-vocabulary any small model."
            )
        for path, cache in zip(settings.cache, data.caches, strict=True):
            topk = cache.manifest.field("topk_logprobs")
            if topk is None or topk.attributes.get("kind") != "policy":
                raise UsageError(
                    f"--algorithm external needs a top-k policy, and {path} has none. "
                    "Capture with --fields topk --topk-kind policy, or train dspark or eagle3."
                )
        dataset = data.first
        SparseTVD(dataset)  # It checks the policy's settings, before anything is downloaded.
        draft = cls(settings.draft_model)
        if settings.swap_vocabulary:
            draft.tokenizer = swap_vocabulary(draft.model, draft.tokenizer, dataset)
        elif dataset.tokenizer_json is not None:
            try:
                check_tokenizer(dataset, draft.tokenizer)
            except PreflightError as error:
                raise PreflightError(
                    f"{error}\nTo give this draft the target's tokenizer, add --swap-vocabulary."
                ) from None
        longest = max(cache.lengths.max() for cache in data.caches)
        if (context := draft.context) and min(settings.max_length, longest) > context:
            raise UsageError(f"Samples are past the draft's context. Give --max-length {context}.")
        return draft

    @classmethod
    def load(cls, folder: str, embedding: Tensor) -> Self:
        return cls(folder)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def match_padding(self, vocab_size: int) -> None:
        """Engines want the target's number of rows, and unlike `propose` draft from all of them."""
        real = min(len(self.tokenizer), len(self.model.get_input_embeddings().weight))
        rebuild_rows(self.model, [[row] if row < real else [] for row in range(vocab_size)])

    def objective(self, settings: TrainSettings, dataset: Dataset) -> Objective:
        return SparseTVD(
            dataset, deployment=bool(settings.deployment), chunk_tokens=settings.chunk_tokens
        )

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return logits as blocks of one. No token sees padding, which is on the right."""
        logits: Tensor = self.model(input_ids=input_ids, use_cache=False).logits
        return logits[:, :, None]

    def loss(self, batch: Batch, objective: Objective) -> Loss:
        score = objective(self(batch["input_ids"]), batch)
        return Loss(score.losses.sum(), score.mask.sum(), score)

    def token_ids(self) -> Tensor:
        return torch.arange(len(self.tokenizer), device=self.model.device)

    def teacher_force(
        self, tokens: Tensor, aux: Tensor, chunks: Sequence[Tensor]
    ) -> Iterator[Drafted]:
        size = len(self.tokenizer)
        logits = self(tokens[None, : self.context].clamp(max=size - 1))[0, :, 0, :size]
        for anchors in chunks:
            rows = anchors[:, None] + torch.arange(self.draft_tokens, device=anchors.device)
            yield Drafted(logits[rows.clamp(max=len(logits) - 1)], rows < len(logits))

    def reset(self) -> None:
        self._text = Continuation(self.model)

    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        token_ids = self.token_ids()
        self._text.rewind(len(tokens) - 1)
        # A target may emit one of its padding rows, of which the draft may have fewer.
        unread = tokens[self._text.length :].clamp(max=len(token_ids) - 1)
        # Learned positions end with the context, and the target goes on alone from there.
        while not self.context or self._text.length + len(unread) <= self.context:
            unread = draw(self._text.read(unread, rows=1)[0, : len(token_ids)], token_ids)
            yield unread

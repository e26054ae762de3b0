"""DFlash: a block of tokens from one forward, each drawn independently of the others.

Slot j of a block predicts the token at its own position, j after the anchor. So the anchor's slot
predicts nothing, and a block drafts one token fewer than its size.
"""

from collections.abc import Iterator, Sequence
from typing import Self

from torch import Tensor

from speccache import UsageError
from speccache_draft.blocks import BlockConfig, BlockDraft, decayed_loss, draw_anchors
from speccache_draft.data import TrainingData
from speccache_draft.model import Batch, Drafted, Draw, Loss, Objective
from speccache_draft.settings import TrainSettings


class DFlashConfig(BlockConfig):
    model_type: str = "dflash"


class DFlash(BlockDraft):
    config_class = DFlashConfig

    def __init__(self, config: DFlashConfig, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        self.draft_tokens = config.block_size - 1

    @classmethod
    def create(cls, settings: TrainSettings, data: TrainingData) -> Self:
        if settings.block_size == 1:
            raise UsageError(
                "A dflash block includes its anchor. Give a --block-size of 2 or more."
            )
        return super().create(settings, data)

    def forward(self, input_ids: Tensor, aux: Tensor, anchors: Tensor) -> Tensor:
        """Return the LM head's input at each mask token, [B, anchors, block - 1, H]."""
        return self.blocks_at(anchors, input_ids, aux)[:, :, 1:]

    def loss(self, batch: Batch, objective: Objective) -> Loss:
        anchors = draw_anchors(batch["loss_mask"], self.config.num_anchors)
        states = self(batch["input_ids"], batch["aux_hidden"], anchors)
        score = objective(states, batch, anchors=anchors, head=self.lm_head)
        return decayed_loss(score.cross_entropy, score)

    def teacher_force(
        self, tokens: Tensor, aux: Tensor, chunks: Sequence[Tensor]
    ) -> Iterator[Drafted]:
        for anchors in chunks:
            states = self(tokens[None], aux[None], anchors[None])
            yield Drafted(self.lm_head(states[0, :, : self.draft_tokens]))

    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        for logits in self.lm_head(self.next_block(tokens, aux)[1:]):
            yield draw(logits, self.token_ids())

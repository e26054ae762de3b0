"""DSpark: a block of tokens from one forward, each biased by the token before it.

Slot j of a block predicts the token j + 1 positions after the anchor.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from speccache_draft.blocks import BlockConfig, BlockDraft, decayed_loss, draw_anchors
from speccache_draft.model import Batch, Drafted, Draw, Loss, Objective

CE_WEIGHT, L1_WEIGHT = 0.1, 0.9


class DSparkConfig(BlockConfig):
    model_type: str = "dspark"
    markov_rank: int


class DSpark(BlockDraft):
    config_class = DSparkConfig
    #: Drafting stops before the first token that is less likely than this to be accepted.
    min_confidence = 0.0

    def __init__(self, config: DSparkConfig, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        self.draft_tokens = config.block_size
        self.markov_in = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_out = nn.Linear(config.markov_rank, config.draft_vocab_size, bias=False)
        nn.init.zeros_(self.markov_out.weight)
        self.confidence_head = nn.Linear(config.hidden_size + config.markov_rank, 1)

    def forward(self, input_ids: Tensor, aux: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two inputs of `logits`, each [B, anchors, block, width]."""
        slots = torch.arange(self.config.block_size, device=anchors.device)
        positions = (anchors.clamp(min=0)[..., None] + slots).clamp(max=input_ids.shape[1] - 1)
        previous = input_ids.gather(1, positions.flatten(1)).view_as(positions)
        return self.blocks_at(anchors, input_ids, aux), self.markov_in(previous)

    def logits(self, states: Tensor, previous: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(states) + self.markov_out(previous)
        return logits

    def loss(self, batch: Batch, objective: Objective) -> Loss:
        anchors = draw_anchors(batch["loss_mask"], self.config.num_anchors)
        inputs = self(batch["input_ids"], batch["aux_hidden"], anchors)
        score = objective(inputs, batch, anchors=anchors, head=self.logits)
        confidence_loss = functional.binary_cross_entropy_with_logits(
            self._confidence(*inputs), 1 - score.tvd.detach(), reduction="none"
        )
        losses = CE_WEIGHT * score.cross_entropy + L1_WEIGHT * 2 * score.tvd + confidence_loss
        return decayed_loss(losses, score)

    def teacher_force(
        self, tokens: Tensor, aux: Tensor, chunks: Sequence[Tensor]
    ) -> Iterator[Drafted]:
        for anchors in chunks:
            block = self(tokens[None], aux[None], anchors[None])
            inputs = [part[0, :, : self.draft_tokens] for part in block]
            is_sure = self._confidence(*inputs).sigmoid() >= self.min_confidence
            yield Drafted(self.logits(*inputs), is_sure)

    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        token = tokens[-1:]
        for state in self.next_block(tokens, aux):
            previous = self.markov_in(token)[0]
            if self._confidence(state, previous).sigmoid() < self.min_confidence:
                return
            token = draw(self.logits(state, previous), self.token_ids())
            yield token

    def _confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        logit: Tensor = self.confidence_head(torch.cat([states, previous], dim=-1))
        return logit[..., 0].float()

"""DSpark: a block of tokens from one forward, each biased by the token before it.

A block is the anchor's token and then mask tokens. It attends to itself, and to the target's
states before the anchor. Slot j predicts the token j + 1 positions after the anchor.
"""

from collections.abc import Iterator
from typing import Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from speccache import Dataset, UsageError
from speccache_draft.attached import AttachedDraft
from speccache_draft.config import DraftConfig, derive_sizes
from speccache_draft.layers import DecoderLayer, append, rms_norm
from speccache_draft.model import Batch, Draw, Loss, Objective
from speccache_draft.settings import TrainSettings

CE_WEIGHT, L1_WEIGHT, GAMMA = 0.1, 0.9, 4.0


class DSparkConfig(DraftConfig):
    model_type: str = "dspark"
    mask_token_id: int
    block_size: int
    num_anchors: int
    markov_rank: int


class DSpark(AttachedDraft):
    config_class = DSparkConfig
    loss_kind = "tvd"
    #: Drafting stops before the first token that is less likely than this to be accepted.
    min_confidence = 0.0

    def __init__(self, config: DSparkConfig, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        self.draft_tokens = config.block_size
        self.hidden_norm = rms_norm(config)
        self._stack = [
            DecoderLayer(config, config.hidden_size, qk_norm=True)
            for _ in range(config.num_hidden_layers)
        ]
        self.layers = nn.ModuleList(self._stack)
        self.markov_in = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_out = nn.Linear(config.markov_rank, config.draft_vocab_size, bias=False)
        nn.init.zeros_(self.markov_out.weight)
        self.confidence_head = nn.Linear(config.hidden_size + config.markov_rank, 1)
        self.reset()

    @classmethod
    def create(cls, settings: TrainSettings, dataset: Dataset) -> Self:
        config = DSparkConfig(
            **derive_sizes(settings, dataset),
            **settings.model_dump(include={"block_size", "num_anchors", "markov_rank"}),
            target_layer_ids=settings.layers or dataset.layers,
            num_hidden_layers=settings.num_layers or 1,
            mask_token_id=_mask_token_id(settings.mask_token, dataset),
        )
        return cls.from_config(config, settings, dataset)

    def forward(self, input_ids: Tensor, aux: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two inputs of `logits`, each [B, anchors, block, width]."""
        slots = torch.arange(self.config.block_size, device=anchors.device)
        block_positions = anchors.clamp(min=0)[..., None] + slots
        previous = input_ids.gather(1, block_positions.flatten(1).clamp(max=input_ids.shape[1] - 1))
        previous = previous.view_as(block_positions)
        states = self._blocks(previous[..., 0], block_positions, self._context(aux, start=0))
        return states, self.markov_in(previous)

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
        slots = torch.arange(self.config.block_size, device=anchors.device)
        # A block ends with its answer, even if the next answer starts within it.
        weights = score.mask.cumprod(-1) * torch.exp(-slots / GAMMA)
        return Loss((weights * losses).sum(), weights.sum(), score)

    def reset(self) -> None:
        self._memory: list[Tensor | None] = [None] * len(self._stack)

    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        anchor, token = len(tokens) - 1, tokens[-1:]
        context = list(map(append, self._memory, self._context(aux[None], anchor - len(aux))))
        self._memory = [*context]
        block_positions = anchor + torch.arange(self.config.block_size, device=tokens.device)
        for state in self._blocks(token[None], block_positions[None, None], context)[0, 0]:
            previous = self.markov_in(token)[0]
            if self._confidence(state, previous).sigmoid() < self.min_confidence:
                return
            token = draw(self.logits(state, previous), self.token_ids())
            yield token

    def _context(self, aux: Tensor, start: int) -> list[Tensor]:
        """Return each layer's keys and values for the target's states."""
        fused = self.hidden_norm(self.fc(aux.flatten(2)))
        positions = start + torch.arange(aux.shape[1], device=aux.device)
        return [layer.self_attn.keys_values(fused, positions) for layer in self._stack]

    def _blocks(
        self, anchor_tokens: Tensor, block_positions: Tensor, context: list[Tensor]
    ) -> Tensor:
        size, device = self.config.block_size, block_positions.device
        tokens = functional.pad(
            anchor_tokens[..., None], (0, size - 1), value=self.config.mask_token_id
        )
        states, positions = self.embed_tokens(tokens.flatten(1)), block_positions.flatten(1)
        anchors = block_positions[..., 0].repeat_interleave(size, 1)
        blocks = torch.arange(positions.shape[1], device=device) // size
        before_anchor = torch.arange(context[0].shape[-2], device=device) < anchors[..., None]
        same_block = (blocks[:, None] == blocks).expand(len(block_positions), -1, -1)
        visible = torch.cat([before_anchor, same_block], dim=-1)[:, None]
        for layer, memory in zip(self._stack, context, strict=True):
            normed = layer.input_layernorm(states)
            keys_values = append(memory, layer.self_attn.keys_values(normed, positions))
            states = layer.finish(states, layer.self_attn(normed, positions, keys_values, visible))
        output: Tensor = self.norm(states).view(*block_positions.shape, -1)
        return output

    def _confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        logit: Tensor = self.confidence_head(torch.cat([states, previous], dim=-1))
        return logit[..., 0].float()


def draw_anchors(loss_mask: Tensor, count: int) -> Tensor:
    """Draw supervised tokens that have a supervised successor: [B, up to `count`], -1 for none."""
    usable = loss_mask & functional.pad(loss_mask[:, 1:], (0, 1))
    scores = torch.rand(usable.shape, device=usable.device).where(usable, -1)
    drawn, anchors = scores.topk(max(1, min(count, int(usable.sum(1).max()))))
    return anchors.where(drawn >= 0, -1)


def _mask_token_id(token: str | None, dataset: Dataset) -> int:
    text = dataset.tokenizer_json
    tokenizer = Tokenizer.from_str(text) if text else None
    if token is not None and token.isdecimal():
        return int(token)
    if token and tokenizer and (number := tokenizer.token_to_id(token)) is not None:
        return int(number)
    added = tokenizer.get_added_tokens_decoder() if tokenizer else {}
    examples = ", ".join(added[number].content for number in sorted(added)[-3:])
    owner = "The cache's tokenizer has" if tokenizer else "The cache has no tokenizer, and so"
    raise UsageError(
        (f"{owner} no token {token!r}. " if token else "")
        + "--algorithm dspark needs --mask-token: a token that the data never holds, or its id. "
        + (f"The tokenizer's last added tokens are {examples}." if examples else "")
    )

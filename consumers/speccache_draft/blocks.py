"""The base of DSpark and DFlash, which draft a block of tokens in one forward.

A block is the anchor's token and then mask tokens. It attends to itself, and to the target's
states before the anchor.
"""

from typing import Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional

from speccache import Dataset, UsageError
from speccache_draft.attached import AttachedDraft
from speccache_draft.config import DraftConfig, derive_sizes
from speccache_draft.data import TrainingData
from speccache_draft.layers import DecoderLayer, append, rms_norm
from speccache_draft.model import Loss
from speccache_draft.settings import TrainSettings
from speccache_objectives import Score

GAMMA = 4.0


class BlockConfig(DraftConfig):
    mask_token_id: int
    block_size: int
    num_anchors: int


class BlockDraft(AttachedDraft):
    loss_kind = "tvd"

    def __init__(self, config: BlockConfig, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        self.hidden_norm = rms_norm(config)
        self._stack = [
            DecoderLayer(config, config.hidden_size, qk_norm=True)
            for _ in range(config.num_hidden_layers)
        ]
        self.layers = nn.ModuleList(self._stack)
        self.reset()

    @classmethod
    def create(cls, settings: TrainSettings, data: TrainingData) -> Self:
        config = cls.config_class.model_validate(
            derive_sizes(settings, data.first)
            | settings.model_dump(include={"block_size", "num_anchors", "markov_rank"})
            | {
                "target_layer_ids": settings.layers or data.first.layers,
                "num_hidden_layers": settings.num_layers or 1,
                "mask_token_id": _mask_token_id(settings, data.first),
            }
        )
        return cls.from_config(config, settings, data)

    def reset(self) -> None:
        self._memory: list[Tensor | None] = [None] * len(self._stack)

    def blocks_at(self, anchors: Tensor, input_ids: Tensor, aux: Tensor) -> Tensor:
        """Return the output of a block at each anchor, [B, anchors, block, H]."""
        anchors = anchors.clamp(min=0)
        return self._blocks(input_ids.gather(1, anchors), anchors, self._context(aux, start=0))

    def next_block(self, tokens: Tensor, aux: Tensor) -> Tensor:
        """Add `aux` to the KV cache, and return the output of a block at the last token."""
        anchor = len(tokens) - 1
        context = list(map(append, self._memory, self._context(aux[None], anchor - len(aux))))
        self._memory = [*context]
        return self._blocks(tokens[None, -1:], tokens.new_tensor([[anchor]]), context)[0, 0]

    def _context(self, aux: Tensor, start: int) -> list[Tensor]:
        """Return each layer's keys and values for the target's states."""
        fused = self.hidden_norm(self.fc(aux.flatten(2)))
        positions = start + torch.arange(aux.shape[1], device=aux.device)
        return [layer.self_attn.keys_values(fused, positions) for layer in self._stack]

    def _blocks(self, anchor_tokens: Tensor, anchors: Tensor, context: list[Tensor]) -> Tensor:
        size, device = self.config.block_size, anchors.device
        tokens = functional.pad(
            anchor_tokens[..., None], (0, size - 1), value=self.config.mask_token_id
        )
        states = self.embed_tokens(tokens.flatten(1))
        positions = (anchors[..., None] + torch.arange(size, device=device)).flatten(1)
        blocks = torch.arange(positions.shape[1], device=device) // size
        before_anchor = torch.arange(context[0].shape[-2], device=device) < anchors[:, blocks, None]
        same_block = (blocks[:, None] == blocks).expand(len(anchors), -1, -1)
        visible = torch.cat([before_anchor, same_block], dim=-1)[:, None]
        for layer, memory in zip(self._stack, context, strict=True):
            normed = layer.input_layernorm(states)
            keys_values = append(memory, layer.self_attn.keys_values(normed, positions))
            states = layer.finish(states, layer.self_attn(normed, positions, keys_values, visible))
        output: Tensor = self.norm(states).view(*tokens.shape, -1)
        return output


def decayed_loss(losses: Tensor, score: Score) -> Loss:
    """Weigh a block's later tokens less, since they count only if the earlier ones are accepted."""
    slots = torch.arange(losses.shape[-1], device=losses.device)
    # A block ends with its answer, even if the next answer starts within it.
    weights = score.mask.cumprod(-1) * torch.exp(-slots / GAMMA)
    return Loss((weights * losses).sum(), weights.sum(), score)


def draw_anchors(loss_mask: Tensor, count: int) -> Tensor:
    """Draw supervised tokens that have a supervised successor: [B, up to `count`], -1 for none."""
    usable = loss_mask & functional.pad(loss_mask[:, 1:], (0, 1))
    scores = torch.rand(usable.shape, device=usable.device).where(usable, -1)
    drawn, anchors = scores.topk(max(1, min(count, int(usable.sum(1).max()))))
    return anchors.where(drawn >= 0, -1)


def _mask_token_id(settings: TrainSettings, dataset: Dataset) -> int:
    token, text = settings.mask_token, dataset.tokenizer_json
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
        + f"--algorithm {settings.algorithm} needs --mask-token: a token that the data never "
        + "holds, or its id. "
        + (f"The tokenizer's last added tokens are {examples}." if examples else "")
    )

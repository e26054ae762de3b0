"""EAGLE-3: one decoder layer that goes on from the target's states, a token at a time.

Its input at t is the target's states at t and the token t + 1, and it predicts token t + 2.
From there its own output stands in for the target's states. The weights' names and config.json
are those of SGLang's LlamaForCausalLMEagle3.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from pydantic import computed_field
from torch import Tensor, nn

from speccache import Dataset, UsageError
from speccache_draft.attached import AttachedDraft
from speccache_draft.config import DraftConfig, derive_sizes
from speccache_draft.data import TrainingData
from speccache_draft.layers import DecoderLayer, append, rms_norm
from speccache_draft.model import Batch, Drafted, Draw, Layer, Loss, Objective
from speccache_draft.settings import TrainSettings

STEP_DECAY = 0.8


class Eagle3Config(DraftConfig):
    unroll: int
    architectures: tuple[str, ...] = ("LlamaForCausalLMEagle3",)
    model_type: str = "llama"
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    fc_norm: bool = True

    @computed_field
    def eagle_config(self) -> dict[str, Any]:
        # SGLang's id i is the output of layer i, as a cache's is. vLLM's is that layer's input.
        ids = self.target_layer_ids
        return {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": ids}


class Eagle3Layer(DecoderLayer):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__(config, 2 * config.hidden_size, qk_norm=False)
        self.hidden_norm = rms_norm(config)

    def forward(
        self,
        embeds: Tensor,
        states: Tensor,
        positions: Tensor,
        memory: Tensor | None,
        visible: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the new states, and `memory` with these positions' keys and values."""
        both = torch.cat([self.input_layernorm(embeds), self.hidden_norm(states)], dim=-1)
        memory = append(memory, self.self_attn.keys_values(both, positions))
        return self.finish(states, self.self_attn(both, positions, memory, visible)), memory


class Eagle3(AttachedDraft):
    config_class = Eagle3Config
    loss_kind = "soft_ce"

    def __init__(self, config: Eagle3Config, embedding: Tensor) -> None:
        super().__init__(config, embedding)
        self.draft_tokens = config.unroll
        # The layers' scales differ by orders of magnitude.
        self.fc_norm = nn.ModuleList(rms_norm(config) for _ in self.target_layers)
        self.midlayer = Eagle3Layer(config)
        self.reset()

    @classmethod
    def create(cls, settings: TrainSettings, data: TrainingData) -> Self:
        config = Eagle3Config(
            **derive_sizes(settings, data.first),
            target_layer_ids=_three_layers(settings, data.first),
            unroll=settings.unroll or 1,
        )
        return cls.from_config(config, settings, data)

    def forward(self, input_ids: Tensor, aux: Tensor) -> Tensor:
        """Draft from every position at once. [B, S, k] predicts token t + 2 + k."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        states, memory, outputs = self._fuse(aux), None, []
        # A step sees the target's states up to t, and of the steps since only those from t.
        visible, own = positions[:, None] >= positions, positions[:, None] == positions
        for step in range(self.draft_tokens):
            embeds = self.embed_tokens(input_ids.roll(-1 - step, 1))
            states, memory = self.midlayer(embeds, states, positions + step, memory, visible)
            visible = torch.cat([visible, own], dim=1)
            outputs.append(self.norm(states))
        return torch.stack(outputs, dim=2)

    def loss(self, batch: Batch, objective: Objective) -> Loss:
        states = self(batch["input_ids"], batch["aux_hidden"])
        score = objective(states, batch, head=self.lm_head, ahead=2)
        weights = score.mask * STEP_DECAY ** torch.arange(states.shape[2], device=states.device)
        return Loss((weights * score.losses).sum(), weights.sum(), score)

    def teacher_force(
        self, tokens: Tensor, aux: Tensor, chunks: Sequence[Tensor]
    ) -> Iterator[Drafted]:
        states = self(tokens[None], aux[None])[0]
        for anchors in chunks:
            yield Drafted(self.lm_head(states[anchors - 1]))

    def reset(self) -> None:
        self._memory: Tensor | None = None

    def propose(self, tokens: Tensor, aux: Tensor, draw: Draw) -> Iterator[Tensor]:
        read = torch.arange(len(tokens) - 1, device=tokens.device)
        new = read[-len(aux) :]
        embeds, visible = self.embed_tokens(tokens[None, new + 1]), new[:, None] >= read
        states, memory = self.midlayer(embeds, self._fuse(aux[None]), new, self._memory, visible)
        # Keys of drafted steps are not kept, even if accepted: the target's states replace them.
        self._memory = memory
        for step in itertools.count(1):
            states = states[:, -1:]
            token = draw(self.lm_head(self.norm(states))[0, 0], self.token_ids())
            yield token
            embeds = self.embed_tokens(token[None])
            states, memory = self.midlayer(embeds, states, read[-1:] + step, memory, None)

    def _fuse(self, aux: Tensor) -> Tensor:
        normed = [norm(layer) for norm, layer in zip(self.fc_norm, aux.unbind(2), strict=True)]
        fused: Tensor = self.fc(torch.cat(normed, dim=-1))
        return fused


def _three_layers(settings: TrainSettings, dataset: Dataset) -> tuple[Layer, ...]:
    """SGLang gives the layers in ascending order, and cannot give the last one's output."""
    target = dataset.manifest.target
    last = target.num_layers - 1 if target else None
    usable = sorted(n for n in dataset.layers if isinstance(n, int) and n not in (-1, last))
    spread = usable[:1] + usable[len(usable) // 2 :][:1] + usable[-1:]
    chosen = [n for n in usable if n in (settings.layers or spread)]
    if len(chosen) != 3 or len(settings.layers or spread) != 3:
        raise UsageError(
            "--algorithm eagle3 takes three decoder layers, not the target's last, and of those "
            f"the cache has {usable}. "
            + ("Name three with --layers." if len(usable) >= 3 else "Capture with more --layers.")
        )
    return tuple(chosen)

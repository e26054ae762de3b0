"""Exports Automodel's DSpark and EAGLE-3 caches."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any, BinaryIO

import torch

from speccache import collate_for
from speccache.plugin import Export, ExportSource, Layout, Part, TensorWriter
from speccache_peers.formats import writing
from speccache_peers.formats.automodel import DTYPES, KEYS, LENGTHS, MANIFEST, WEIGHTS, shard_name

_DEFAULT_DRAFT_SIZE = 32_000
_NO_TEMPLATE = hashlib.sha256(b"").hexdigest()


class _AutomodelExport(Export):
    keeps = ("loss_mask", "head")
    #: The dtype and shape of one row of a shard, by key.
    _row: dict[str, tuple[torch.dtype, tuple[int, ...]]]

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        source.take("aux_hidden", "last_hidden")
        manifest = source.manifest
        if manifest.head is None or manifest.target is None:
            raise source.refuse(
                "needs the target's embedding and LM head, which this cache lacks. Give the "
                "target as --model."
            )
        self._head, self._target = manifest.head, manifest.target
        pad_id = source.options.pad_id
        if pad_id is None and manifest.tokenizer:
            pad_id = manifest.tokenizer.pad_id
        if pad_id is None or pad_id >= self._target.vocab_size:
            raise source.refuse(
                "pads every sample with the tokenizer's pad token. Give its id, which is below "
                f"{self._target.vocab_size}, as --pad-id."
            )
        self._pad_id, self._model = pad_id, writing.model_name(source)
        longest = int(source.lengths.max())
        self._length = source.options.seq_length or longest
        if self._length < longest:
            raise source.refuse(
                f"cuts no sample, and the longest has {longest:,} tokens. Raise --seq-length, or "
                "choose shorter ones with --samples."
            )
        states = source.field("last_hidden")
        self._dtype: torch.dtype = getattr(torch, states.dtype)
        self._dtype_name = next(name for name, dtype in DTYPES.items() if dtype == states.dtype)
        self._aux_width = len(source.dataset.layers) * states.width
        self.notes.append(
            f"Automodel's recipe must have seq_length {self._length}; --seq-length gives another."
        )

    def _warn_of_head(self, *kept: str) -> None:
        if lost := sorted(self.source.dataset.head.tensors().keys() - set(kept)):
            self.warnings.append(
                f"--to {self.source.to} does not hold, and so leaves out, these tensors of the "
                f"target's head: {', '.join(lost)}."
            )

    @abstractmethod
    def _arrange(self, sample: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return a sample's row by key. Where a tensor ends early, the rest is zero."""

    @abstractmethod
    def _final_parts(self, manifest: dict[str, Any]) -> Iterator[Part]: ...

    def _stated(self, name: str) -> Any:
        """Return a setting of the capture, or None if the parts of a merged cache differ in it."""
        value = self.source.identity.get(name)
        return None if isinstance(value, list) else value

    @cached_property
    def _row_bytes(self) -> int:
        return sum(dtype.itemsize * prod(shape) for dtype, shape in self._row.values())

    def planned_bytes(self) -> int:
        return (
            len(self.source) * self._row_bytes
            + 4 * self._target.vocab_size * self._target.hidden_size
        )

    def parts(self) -> Iterator[Part]:
        count = len(self.source)
        size = min(count, max(1, writing.SHARD_BYTES // self._row_bytes))
        shards = [range(start, min(start + size, count)) for start in range(0, count, size)]
        yield from writing.shard_parts(self.source, shards, shard_name, self._write_shard)
        yield from self._final_parts(
            {
                "target_model": self._model,
                "target_vocab_size": self._target.vocab_size,
                "seq_length": self._length,
                "dtype": self._dtype_name,
                "num_samples": count,
                "shard_size": size,
                "shuffle_seed": self._stated("seed"),
            }
        )

    def _write_shard(self, samples: range, stream: BinaryIO) -> None:
        shapes = {key: (dtype, (len(samples), *shape)) for key, (dtype, shape) in self._row.items()}
        lengths = " ".join(str(self.source.lengths[sample]) for sample in samples)
        writer = TensorWriter(stream, shapes, {LENGTHS: lengths})
        stream.truncate(writer.file_bytes)  # The padding is zeros, and is not written.
        for row, sample in enumerate(samples):
            for key, values in self._arrange(self.source.read(sample)).items():
                writer.write(key, row, values)


class AutomodelDSparkExport(_AutomodelExport):
    options = ("model_name", "seq_length")

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        writing.require_no_unnormed_last_layer(source)
        head, length = self._head, self._length
        self._row = {
            "input_ids": (torch.int64, (length,)),
            "loss_mask": (torch.int64, (length,)),
            KEYS["aux_hidden"]: (self._dtype, (length, self._aux_width)),
            KEYS["last_hidden"]: (self._dtype, (length, self._target.hidden_size)),
        }
        self.declared = {"pad_id": self._pad_id}
        self._warn_of_head("embedding.weight", "head.weight")
        scales = {head.hidden_divisor, head.logit_multiplier, head.logit_divisor}
        if scales != {1} or head.soft_cap or source.dataset.head.bias is not None:
            self.warnings.append(
                "The target scales, caps or biases its logits, and Automodel's cache holds only "
                "the head's matrix: logits from that alone are not the target's."
            )

    def _arrange(self, sample: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        padding = (0, self._length - len(sample["input_ids"]))
        return {
            "input_ids": torch.nn.functional.pad(sample["input_ids"], padding, value=self._pad_id),
            "loss_mask": sample["loss_mask"],
            **{key: sample[name] for name, key in KEYS.items()},
        }

    def _final_parts(self, manifest: dict[str, Any]) -> Iterator[Part]:
        source, target = self.source, self._target
        yield Part(WEIGHTS, self._write_weights)
        layers = [target.num_layers - 1 if n == "final" else n for n in source.dataset.layers]
        members = {
            "format_version": 1,
            "complete": True,
            "target_model_type": target.model_type,
            "hidden_size": target.hidden_size,
            "num_hidden_layers": target.num_layers,
            "target_hidden_dim": self._aux_width,
            "target_last_hidden_dim": target.hidden_size,
            "target_layer_ids": layers,
            "train_data_path": source.origin.get("data", ""),
            "train_split": self._stated("split"),
            "mask_reasoning_content": self._stated("mask_reasoning") or False,
            "chat_template_sha256": self._stated("chat_template") or _NO_TEMPLATE,
        }
        yield writing.json_part(MANIFEST, manifest | members)

    def _write_weights(self, stream: BinaryIO) -> None:
        head, rows = self.source.dataset.head, self._target.vocab_size
        matrices = {
            "embed_tokens.weight": head.embedding[:rows],
            "lm_head.weight": head.weight[:rows],
        }
        TensorWriter.write_all(stream, matrices, self._dtype)


class AutomodelEagle3Export(_AutomodelExport):
    options = ("model_name", "seq_length", "draft_vocab_size", "top_k")

    def __init__(self, source: ExportSource) -> None:
        super().__init__(source)
        writing.require_three_layers(source)
        if -1 in writing.numbered_layers(source):
            raise source.refuse("has no id for layer -1, the embedding. Choose other --layers.")
        size = writing.checked_draft_size(source) or _DEFAULT_DRAFT_SIZE
        self._draft_size = size = min(size, self._head.num_logits)
        top_k, length = source.options.top_k or 0, self._length
        self._top_k = top_k if top_k < size else 0
        self._row = {
            **dict.fromkeys(("input_ids", "attention_mask", "loss_mask"), (torch.int64, (length,))),
            "aux_hidden_states": (self._dtype, (length, self._aux_width)),
            "position_mask": (torch.bool, (length, 1)),
            **(
                {
                    "target_probs_values": (self._dtype, (length, top_k)),
                    "target_probs_indices": (torch.int32, (length, top_k)),
                }
                if self._top_k
                else {"target_probs": (self._dtype, (length, size))}
            ),
        }
        self._warn_of_head("embedding.weight")
        self.notes.append(
            f"The draft's vocabulary has {size:,} tokens; --draft-vocab-size gives another."
        )
        self.warnings.append(
            "Automodel's EAGLE-3 cache holds neither a sample's first token nor last_hidden, only "
            "the probabilities computed from it, so it cannot be converted back."
        )

    @cached_property
    def _selected(self) -> list[int]:
        """The draft's tokens: the special ones, then the others by falling frequency."""
        size, tokenizer = self._head.num_logits, self.source.manifest.tokenizer
        if self._draft_size == size:
            return list(range(size))
        special = [tokenizer.bos_id, *tokenizer.eos_ids] if tokenizer else []
        ranked = dict.fromkeys(
            [*special, self._pad_id, *writing.ranked_tokens(self.source).tolist()]
        )
        return [token for token in ranked if token is not None and token < size][: self._draft_size]

    @cached_property
    def _layout(self) -> Layout:
        return collate_for(
            self.source.dataset,
            "automodel-eagle3",
            max_length=self._length,
            pad_id=self._pad_id,
            selected_token_ids=self._selected,
        )

    def _arrange(self, sample: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # The logits of every token are most of this export's work.
        device = "cuda" if torch.cuda.is_available() else "cpu"
        batch = self._layout([{name: values.to(device) for name, values in sample.items()}])
        row = {key: values[0] for key, values in batch.items()}
        if self._top_k:
            values, row["target_probs_indices"] = row.pop("target_probs").topk(self._top_k)
            row["target_probs_values"] = values.float() / values.float().sum(-1, keepdim=True)
        return row

    def _final_parts(self, manifest: dict[str, Any]) -> Iterator[Part]:
        yield Part("target_embeddings.safetensors", self._write_embedding)
        members = {
            "format_version": 2,
            "draft_vocab_size": self._draft_size,
            "target_probs_topk": self._top_k,
            "aux_hidden_dim": self._aux_width,
            "aux_layer_ids": self.source.dataset.layers,
            "selected_token_ids": self._selected,
            "input_data": self.source.origin.get("data", ""),
            "split": self._stated("split"),
        }
        yield writing.json_part(MANIFEST, manifest | members)

    def _write_embedding(self, stream: BinaryIO) -> None:
        embedding = self.source.dataset.head.embedding[: self._target.vocab_size]
        TensorWriter.write_all(stream, {"weight": embedding}, torch.float32)

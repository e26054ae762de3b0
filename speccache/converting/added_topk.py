"""Computes the top-k fields of a conversion from `last_hidden` and the cached head."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import JsonValue

from speccache.capturing.settings import CaptureSettings
from speccache.capturing.topk_scoring import Scorer
from speccache.converting.conversion import lossy_codecs
from speccache.dataset import Dataset
from speccache.errors import PreflightError, UsageError
from speccache.format.fields import Field
from speccache.loading.memory import choose_device
from speccache.reporting import Reporter
from speccache.writing.ranks import Rank

_OF_A_POLICY = ("top_k", "temperature", "top_p")


class AddedTopk:
    """`flags` are those of a capture's top-k fields, and None where the user gave none."""

    def __init__(
        self, source: Dataset, flags: Mapping[str, Any], device: str | None, reporter: Reporter
    ) -> None:
        unused = {"model": "-", "data": "-", "out": "-", "fields": "topk"}
        if flags["topk_kind"] == "raw" and (flags["temperature"], flags["top_p"]) != (None, None):
            raise UsageError("--temperature and --top-p have no effect with --topk-kind raw.")
        scorer = Scorer.from_settings(CaptureSettings.parse(unused | dict(flags)))
        assert scorer is not None
        manifest = source.manifest
        if manifest.head is None or manifest.target is None:
            raise PreflightError(
                "Top-k is computed with the target's head and sizes, which this cache does not "
                "carry. Give the target as --model."
            )
        if "last_hidden" not in source.fields:
            raise PreflightError(
                f"Top-k is computed from last_hidden, and this cache has only "
                f"{', '.join(source.fields)}. Run `speccache capture` with this cache as --data, "
                "and topk among --fields."
            )
        self._scorer, self._states = scorer, source.select("last_hidden")
        self._device = _device(device)
        self._vocab_size = manifest.head.num_logits
        if manifest.tokenizer:
            self._vocab_size = min(self._vocab_size, manifest.tokenizer.size)
        else:
            reporter.warn(
                "This cache does not record its tokenizer's size, so top-k is taken over all "
                f"{self._vocab_size:,} rows of the head, including any vocabulary padding. To "
                "leave that out, run `speccache capture` with the new cache as --data."
            )
        dtype = self._states._outputs["last_hidden"].field.dtype
        self.fields: list[Field] = scorer.fields(manifest.target, dtype)
        if lossy := lossy_codecs(self._states):
            reporter.warn(
                f"Top-k is computed from hidden states that are lossy ({', '.join(lossy)}), so it "
                "is marked lossy too. Where an exact cache exists, convert that."
            )
            attributes = self.fields[1].attributes | {"lossy": True}
            self.fields[1] = self.fields[1].model_copy(update={"attributes": attributes})
        if scorer.all_rows and manifest.coarse_unsupervised:
            reporter.warn(
                "The final states of unsupervised tokens are coarser than the others, so their "
                "top-k rows are far from the target's. Leave out --topk-rows all, or convert a "
                "cache whose codec has no unsupervised=."
            )

    def over(self, inherited: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Return the new identity. The policy that generated the text stays as it was recorded."""
        ours = self._scorer.identity()
        if inherited.get("generate"):
            return inherited | {name: ours[name] for name in ours if name not in _OF_A_POLICY}
        return {name: inherited[name] for name in inherited if name not in _OF_A_POLICY} | ours

    def compute(self, index: int, read: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """`read` is what the conversion has already read of the sample."""
        sample = read if "last_hidden" in read else self._states[index]
        ids, logprobs = self._scorer.score(
            sample["last_hidden"].to(self._device),
            sample["loss_mask"],
            lambda states: self._states.logits(states)[..., : self._vocab_size],
            self._vocab_size,
        )
        return {"topk_ids": ids, "topk_logprobs": logprobs}


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda" and torch.cuda.device_count() > 1:
        name = f"cuda:{Rank.find().local_rank}"
    return choose_device(name, False)[0] or torch.device("cpu")

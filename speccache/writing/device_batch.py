"""A forward's samples on a GPU: checked and quantised there, and sent to the host in one copy."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from speccache.codecs.quantising import QuantisedForward
from speccache.codecs.stages import Quantised
from speccache.format.codec import Codec
from speccache.format.fields import HIDDEN_FIELDS
from speccache.reading.tensors import as_array
from speccache.writing.gpu import Gpu
from speccache.writing.host_memory import Buffer, aligned
from speccache.writing.sample_values import SampleLayout, copy_states
from speccache.writing.shard_writer import Sample, Values

# In a wider row, more values would not change what `find_invalid_value` says.
_SUMMARY_WIDTH = 8
_STATES, _LOWS, _HIGHS, _FIELD, _QUANTISED = "states", "lows", "highs", "field.", "quantised."


@dataclass(frozen=True)
class Snapshot:
    #: Still without values.
    sample: Sample
    #: [columns, tokens, width], on the GPU.
    states: torch.Tensor
    #: The other fields, each on the GPU or the host.
    others: dict[str, torch.Tensor]
    #: The first tokens of the chunks that the host is to compare with earlier ones.
    repeated: Collection[int]


@dataclass(frozen=True)
class _Entry:
    sample: Sample
    on_host: dict[str, torch.Tensor]
    #: Its first token among the batch's.
    start: int
    #: By first token, each quantised chunk's number, and each other chunk's rows in "states".
    quantised: dict[int, int]
    plain: dict[int, slice]


class DeviceBatch:
    """Gathers samples in the producer's thread. Nothing here waits for the GPU.

    `codec` is given if its first stage is to run on the GPU.
    """

    def __init__(self, gpu: Gpu, layout: SampleLayout, codec: Codec | None) -> None:
        self.gpu = gpu
        self._layout = layout
        self._codec = codec
        self.stream = gpu.current_stream()
        self._dtypes: dict[str, torch.dtype] = {}
        self.snapshots: list[Snapshot] = []
        self.tokens = 0

    def takes(self, on_gpu: Mapping[str, torch.Tensor]) -> bool:
        """Whether a sample with these tensors on a GPU can share a copy with the others."""
        return (
            self._dtypes == {name: tensor.dtype for name, tensor in on_gpu.items()}
            and all(tensor.device == self.gpu.device for tensor in on_gpu.values())
            and self.stream == self.gpu.current_stream()
        )

    def add(
        self,
        sample: Sample,
        tensors: Mapping[str, torch.Tensor],
        on_gpu: Mapping[str, torch.Tensor],
        repeated: Collection[int],
    ) -> None:
        """Copy a sample within the GPU, so that the producer may reuse its memory."""
        states = self._layout.new_states(len(sample.prompt), self.gpu.device)
        copy_states(self._layout.states_of(tensors), states)
        others = {
            name: tensor.to(self.gpu.device if name in on_gpu else "cpu", copy=True)
            for name, tensor in tensors.items()
            if name not in HIDDEN_FIELDS
        }
        self._dtypes = {name: tensor.dtype for name, tensor in on_gpu.items()}
        self.snapshots.append(Snapshot(sample, states, others, repeated))
        self.tokens += len(sample.prompt)

    def pack(self) -> "Transfer":
        """Queue the checks and the codec's first stage, and lay all results in one buffer."""
        layout = self._layout
        quantises = self._codec is not None
        pieces: defaultdict[str, list[torch.Tensor]] = defaultdict(list)
        entries, chunks, masks = [], list[torch.Tensor](), []
        start = plain_rows = 0
        for snapshot in self.snapshots:
            sample, states = snapshot.sample, snapshot.states
            entry = _Entry(sample, {}, start, {}, {})
            for name, tensor in snapshot.others.items():
                if name in self._dtypes:
                    pieces[_FIELD + name].append(tensor[None])
                else:
                    entry.on_host[name] = tensor
            if layout.hidden:
                # NaN reaches both.
                low, high = torch.aminmax(states, dim=2)
                pieces[_LOWS].append(low)
                pieces[_HIGHS].append(high)
                for first, stop, _ in sample.spans if quantises else [(0, states.shape[1], None)]:
                    if quantises and first not in snapshot.repeated:
                        entry.quantised[first] = len(chunks)
                        chunks.append(states[:, first:stop])
                        masks.append(entry.on_host["loss_mask"].numpy()[first:stop])
                    else:
                        entry.plain[first] = slice(plain_rows, plain_rows + stop - first)
                        pieces[_STATES].append(states[:, first:stop])
                        plain_rows += stop - first
            entries.append(entry)
            start += len(sample.prompt)
        forward = None
        if self._codec is not None and chunks:
            lengths = [chunk.shape[1] for chunk in chunks]
            forward = QuantisedForward(
                self._codec, layout.hidden, torch.cat(chunks, 1), lengths, np.concatenate(masks)
            )
            for name, tensor in forward.tensors.items():
                pieces[_QUANTISED + name] = [tensor[None, None]]
        return Transfer(self.gpu, layout, entries, pieces, forward)


class Transfer:
    """One buffer on its way to the host. It has parts, each of pieces joined along axis 1."""

    def __init__(
        self,
        gpu: Gpu,
        layout: SampleLayout,
        entries: list[_Entry],
        pieces: Mapping[str, list[torch.Tensor]],
        forward: QuantisedForward | None,
    ) -> None:
        self._gpu = gpu
        self._layout = layout
        self._entries = entries
        self._forward = forward
        self._parts: dict[str, tuple[slice, torch.dtype, list[int]]] = {}
        end = 0
        for name, tensors in pieces.items():
            shape = list(tensors[0].shape)
            shape[1] = sum(tensor.shape[1] for tensor in tensors)
            size = sum(tensor.nbytes for tensor in tensors)
            self._parts[name] = (slice(end, end + size), tensors[0].dtype, shape)
            end = aligned(end + size)
        #: What crosses the bus.
        self.copied_bytes = end
        #: With the room for the rows that the quantised samples decode to.
        self.host_bytes = end + sum(
            aligned(len(entry.sample.prompt) * layout.token_bytes)
            for entry in entries
            if len(entry.plain) != 1 or entry.quantised
        )
        #: What the samples hold outside that buffer: the fields as given, and then as stored.
        self.other_bytes = sum(
            len(entry.sample.prompt) * layout.other_token_bytes
            + sum(tensor.nbytes for tensor in entry.on_host.values())
            for entry in entries
        )
        self._source: torch.Tensor | None = torch.empty(end, dtype=torch.uint8, device=gpu.device)
        for name, part in self._split(self._source).items():
            torch.cat(pieces[name], 1, out=part)

    def __len__(self) -> int:
        return len(self._entries)

    def start(self, pinned: Buffer) -> Callable[[], None]:
        """Start the copy, and return what waits for it."""
        source, self._source = self._source, None
        assert source is not None
        self._pinned = pinned
        return self._gpu.copy_to_host(source, pinned[: self.copied_bytes])

    def receive(self) -> list[tuple[Sample, Values]]:
        """Once the copy is done, return each sample and a summary of its hidden columns."""
        parts = self._split(torch.from_numpy(self._pinned[: self.copied_bytes]))
        chunks: list[Quantised] = []
        if self._forward is not None:
            arrays = {
                name: parts[_QUANTISED + name][0, 0].numpy() for name in self._forward.tensors
            }
            with self._gpu.using(self._gpu.idle_stream):
                chunks, self._forward = self._forward.split(arrays), None
        layout, room = self._layout, self._pinned[self.copied_bytes :]
        received = []
        for entry in self._entries:
            tokens = len(entry.sample.prompt)
            rows = slice(entry.start, entry.start + tokens)
            others = {
                name.removeprefix(_FIELD): part[0, rows]
                for name, part in parts.items()
                if name.startswith(_FIELD)
            }
            values = layout.other_columns(entry.on_host | others)
            summaries: Values = {}
            if layout.hidden:
                if len(entry.plain) == 1 and not entry.quantised:
                    states = parts[_STATES][:, entry.plain[0]]
                else:
                    states = layout.states_in(room, tokens)
                    room = room[aligned(states.nbytes) :]
                    for first, sent in entry.plain.items():
                        last = first + sent.stop - sent.start
                        as_array(states)[:, first:last] = as_array(parts[_STATES])[:, sent]
                values |= layout.hidden_columns(states)
                summaries = self._summaries(parts[_LOWS][:, rows], parts[_HIGHS][:, rows])
            quantised = {first: chunks[number] for first, number in entry.quantised.items()}
            sample = dataclasses.replace(entry.sample, values=values, quantised=quantised)
            received.append((sample, summaries))
        return received

    def _split(self, buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            name: buffer[span].view(dtype).view(shape)
            for name, (span, dtype, shape) in self._parts.items()
        }

    def _summaries(self, lows: torch.Tensor, highs: torch.Tensor) -> Values:
        """Return short rows with the same extremes. Each is invalid exactly if the whole row is."""
        width = min(_SUMMARY_WIDTH, self._layout.hidden[0].field.width)
        rows = np.repeat(as_array(highs)[:, :, None], width, 2)
        rows[:, :, 0] = as_array(lows)
        return {column.name: rows[slot] for slot, column in enumerate(self._layout.hidden)}

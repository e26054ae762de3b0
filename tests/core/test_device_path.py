"""Values on a GPU, real or simulated, give the files that the same values on the host give."""

import dataclasses
import itertools
import json
import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import speccache
from speccache import Field, Writer
from speccache.codecs.quantising import QuantisedForward
from speccache.format.codec import Codec
from speccache.format.fields import columns_of
from speccache.writing import device_batch, gpu, pipeline, sample_values, shard_sink, shard_writer
from tests.codecs.helpers import prompt, read, row_errors, states
from tests.core.test_pipeline import before, lead_over_a_slow_disk, published
from tests.core.test_spec import description_of
from tests.support import caches
from tests.support.caches import files_of, hidden, make_prompts, make_values, same_bits
from tests.support.gpu import simulated_gpu

ROUTES = Field(name="routed_experts", dtype="int8", shape=(2, 2))
FIELDS = [*hidden(layers=(-1, 2)), *caches.topk(), ROUTES]
PROMPTS = make_prompts([5, 300, 1, 40, 17, 9, 260, 3, 8, 21])


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
def use_gpu(request, monkeypatch):
    """Gives a function, after which values on the device that it returns take a GPU's path."""
    return lambda: "cuda" if request.param == "cuda" else simulated_gpu(monkeypatch) and "cpu"


def write(folder, device, fields=FIELDS, prompts=PROMPTS, values=make_values, **options):
    """The producer overwrites its values as soon as `write` returns."""
    recipe = speccache.Recipe(fields, {}, target=caches.TARGET)
    recipe = dataclasses.replace(recipe, **options.pop("recipe", {}))
    with Writer(folder, prompts, recipe, max_reject_rate=1, **options) as writer:
        for sample in itertools.chain.from_iterable(writer.batches()):
            if sample.id == "s4":
                writer.reject(sample, "the producer says so")
                continue
            given = {
                name: tensor.to(device, torch.int32 if tensor.dtype == torch.int64 else None)
                for name, tensor in values(fields, sample).items()
            }
            writer.write(sample, given)
            for tensor in given.values():
                tensor.zero_()
    return files_of(folder)


@pytest.mark.parametrize(
    ("codec", "fields"),
    [("raw", FIELDS), ("lossless", FIELDS), ("raw", hidden("float32")), ("int8", caches.topk())],
)
def test_the_files_are_those_of_the_host(tmp_path, use_gpu, codec, fields):
    options = {"codec": codec, "shard_tokens": 400, "recipe": {"forward_tokens": 320}}
    expected = write(tmp_path / "host", "cpu", fields, **options)
    assert write(tmp_path / "gpu", use_gpu(), fields, **options) == expected


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 8), ("float16", 100), ("float32", 4)])
def test_the_device_rejects_what_the_host_does(tmp_path, use_gpu, dtype, width):
    spoilers = [
        ("aux_hidden", (2, 1, 3), np.nan),
        ("last_hidden", (1, 0), -np.inf),
        ("last_hidden", (3, -1), 70_000.0),
        ("last_hidden", 2, [0.0, -0.0] * (width // 2)),
        ("last_hidden", 2, [-1.0, 1.0] * (width // 2)),
        ("last_hidden", 2, 1e-10),
        ("aux_hidden", (1, 1), -0.5),
        ("aux_hidden", (1, 0), 0.0),
        ("aux_hidden", (slice(None), 0), 0.0),
        ("topk_logprobs", 1, [-2.0, -1.0, -3.0]),
    ]

    def values(fields, sample):
        made = {name: tensor.float() for name, tensor in make_values(fields, sample).items()}
        if (number := int(sample.id[1:]) - 5) >= 0:
            name, index, value = spoilers[number]
            made[name][index] = torch.tensor(value)
        return made | {"topk_ids": made["topk_ids"].long()}

    arguments = (hidden(dtype, (-1, 2), width) + caches.topk(), make_prompts([4] * 15), values)
    expected = write(tmp_path / "host", "cpu", *arguments)
    rejected = {json.loads(line)["id"] for line in expected["rejects.jsonl"].splitlines()}
    assert {"s5", "s6", "s8", "s13", "s14"} <= rejected and not {"s9", "s12"} & rejected
    assert write(tmp_path / "gpu", use_gpu(), *arguments) == expected


def test_an_integer_that_its_field_cannot_hold_is_an_error(tmp_path, use_gpu):
    def values(fields, sample):
        return {"routed_experts": torch.full((len(sample), 2, 2), 128)}

    with pytest.raises(speccache.UsageError, match="int8 cannot hold"):
        write(tmp_path, use_gpu(), [ROUTES], values=values)


def test_each_forward_is_one_copy_into_one_buffer_and_the_producer_never_waits(
    tmp_path, monkeypatch
):
    simulation = simulated_gpu(monkeypatch)
    prompts = [prompt(f"p{n}", [n] * 10) for n in range(24)]
    write(tmp_path / "a", "cpu", prompts=prompts, recipe={"forward_tokens": 65})
    assert (len(simulation.copies), len(simulation.pinned)) == (4, 1)
    # A producer that takes a whole shard at once states the size of its forwards.
    write(tmp_path / "b", "cpu", prompts=prompts, recipe={"pack_tokens": 80})
    assert len(simulation.copies) == 4 + 3
    assert simulation.waiters and threading.current_thread() not in simulation.waiters


@pytest.mark.parametrize(
    ("owner", "name"), [(sample_values.SampleLayout, "new_states"), (device_batch, "Transfer")]
)
def test_a_full_gpu_loses_no_sample(tmp_path, monkeypatch, caplog, owner, name):
    expected = write(tmp_path / "host", "cpu")
    original, calls = getattr(owner, name), itertools.count()

    def every_other(*arguments):
        if next(calls) % 2:
            raise torch.OutOfMemoryError
        return original(*arguments)

    simulated_gpu(monkeypatch)
    monkeypatch.setattr(owner, name, every_other)
    assert write(tmp_path / "gpu", "cpu") == expected
    assert caplog.text.count("The GPU has no room") == 1


class Gathers(TorchDispatchMode):
    """Finds the largest strided source of a copy, which CUDA first gathers in new GPU memory."""

    most_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default):
            source = args[function is torch.ops.aten.copy_.default]
            self.most_bytes = max(self.most_bytes, 0 if source.is_contiguous() else source.nbytes)
        return function(*args, **kwargs or {})


def test_a_full_gpu_needs_room_for_only_one_layer_of_a_sample(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise torch.OutOfMemoryError

    arguments = (hidden(layers=(0, 1, 2, 3)), make_prompts([300]))
    expected = write(tmp_path / "host", "cpu", *arguments)
    simulated_gpu(monkeypatch)
    monkeypatch.setattr(sample_values.SampleLayout, "new_states", refuse)
    with Gathers() as gathers:
        assert write(tmp_path / "gpu", "cpu", *arguments) == expected
    assert gathers.most_bytes == 300 * caches.WIDTH * 2


def test_fetching_a_chunk_that_did_not_fit_takes_no_gpu_memory():
    rows = states(np.arange(20)).transpose(0, 1).contiguous()
    rows[1, 15] = 1 + rows[1, 15].abs() / 100
    columns = list(columns_of(hidden("float32", width=100)).values())
    forward = QuantisedForward(Codec.parse("int8"), columns, rows, [10, 10], np.ones(20, bool))
    with Gathers() as gathers:
        fitted, fetched = forward.split({n: part.numpy() for n, part in forward.tensors.items()})
    assert fitted.states is None and fetched.states.tobytes() == rows[:, 10:].numpy().tobytes()
    assert gathers.most_bytes == 0


def test_the_fields_on_the_host_count_towards_the_queues_bound(tmp_path, monkeypatch):
    fields = [*hidden(), Field(name="wide", dtype="int64", shape=(4096,))]
    recipe = speccache.Recipe(fields, {}, target=caches.TARGET, forward_tokens=17)
    simulated_gpu(monkeypatch)
    assert lead_over_a_slow_disk(monkeypatch, tmp_path, make_prompts([16] * 20), recipe) <= 4


def test_a_mask_that_changes_after_write_does_not_coarsen_its_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECCACHE_QUANTISE_ON", "gpu")
    given = []

    def values(fields, sample):
        for earlier in given:
            earlier.loss_mask[:] = False
        given.append(sample)
        return make_values(fields, sample)

    arguments = (hidden(width=100), [prompt("a", [1] * 40), prompt("b", [2] * 40)], values)
    codec = "compact:aux=30%,last=3%,unsupervised=30%"
    expected = write(tmp_path / "host", "cpu", *arguments, codec=codec)
    simulated_gpu(monkeypatch)
    assert write(tmp_path / "gpu", "cpu", *arguments, codec=codec) == expected


def test_a_cuda_error_at_the_end_does_not_cost_the_complete_shards(tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    simulated_gpu(monkeypatch)
    is_closing, is_broken = threading.Event(), threading.Event()
    for name in ("drain", "close"):
        before(monkeypatch, shard_sink.ShardSink, name, lambda _: is_closing.set())
    before(monkeypatch, shard_writer.ShardWriter, "open", lambda *a: is_closing.wait(60))
    before(monkeypatch, gpu.Gpu, "record_timed_event", lambda _: is_broken.is_set() and fail())
    before(monkeypatch, pipeline.Pipeline, "close", lambda _: is_broken.set())
    # The timeline's last events are never read in time, and waiting for them finds the error.
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: is_broken.is_set() and fail())
    before(monkeypatch, torch.cuda.Event, "synchronize", lambda event: event.copies or fail())
    with pytest.raises(RuntimeError, match="illegal memory access"):
        write(tmp_path, "cpu", hidden(), make_prompts([4] * 3), shard_tokens=4)
    assert published(tmp_path) == [0, 1, 2]


@pytest.mark.parametrize(
    ("codec", "error"),
    [("int8", 0.006), ("compact", 0.011), ("compact:aux=30%,last=3%,unsupervised=30%", 0.3)],
)
def test_a_lossy_codec_keeps_its_bytes_and_its_shared_prefixes(
    tmp_path, monkeypatch, use_gpu, codec, error
):
    monkeypatch.setenv("SPECCACHE_QUANTISE_ON", "gpu")
    random = np.random.default_rng(0)
    system = random.integers(caches.VOCABULARY, size=40)
    tails = [random.integers(caches.VOCABULARY, size=n) for n in (30, 300, 0, 20, 5)]
    # A row's error may depend on its mask, so the prefix has one mask too.
    prompts = [
        speccache.Prompt(f"p{n}", np.append(system, tail), np.arange(40 + len(tail)) >= 20)
        for n, tail in enumerate(tails)
    ]
    given = {p.id: states(p.input_ids).bfloat16() for p in prompts}
    given["p0"][50, 1, 7] = torch.nan

    def values(fields, sample):
        rows = given[sample.id].clone()
        return {"aux_hidden": rows[:, :-1], "last_hidden": rows[:, -1]}

    prompts = [prompt("alone", system[::-1]), *prompts]
    given["alone"] = states(system[::-1]).bfloat16()
    options = {"codec": codec, "recipe": {"forward_tokens": 500}}
    arguments, cache = (hidden(width=100), prompts, values), tmp_path / "gpu"
    expected = write(tmp_path / "host", "cpu", *arguments, **options)
    assert write(cache, use_gpu(), *arguments, **options) == expected
    dataset, decoded = speccache.Dataset(cache), read(cache)
    assert dataset.ids == ("alone", "p1", "p2", "p3", "p4")
    assert 0 < row_errors([given[name] for name in dataset.ids], decoded).mean() < error
    _, records, _ = description_of(cache / "shards" / "000000.arrow")
    assert len({tuple(record["blocks"][0][-1]) for record in records[1:]}) == 1
    assert same_bits(decoded[1][:40], decoded[2])
    assert speccache.validate(cache, meaning=False).valid


@pytest.mark.parametrize(
    ("cores", "setting", "on_gpu"),
    [(4, "", True), (8, "", False), (8, "gpu", True), (4, "host", False)],
)
def test_int8_crosses_the_bus_as_bytes_unless_the_host_has_cores_to_spare(
    tmp_path, monkeypatch, cores, setting, on_gpu
):
    arguments = (hidden(width=512), [prompt("a", [1] * 200), prompt("b", [2] * 300)])
    expected = write(tmp_path / "host", "cpu", *arguments, codec="int8")
    simulation = simulated_gpu(monkeypatch)
    monkeypatch.setattr(pipeline, "rank_cores", lambda ranks: cores)
    monkeypatch.setenv("SPECCACHE_QUANTISE_ON", setting)
    assert write(tmp_path / "gpu", "cpu", *arguments, codec="int8") == expected
    share = sum(simulation.copies) / (500 * 3 * 512 * 2)
    assert share < 0.7 if on_gpu else share >= 1


def test_a_mistyped_setting_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECCACHE_QUANTISE_ON", "cuda")
    with pytest.raises(speccache.UsageError, match="set it to gpu or host"):
        write(tmp_path / "cache", "cpu")
    assert not (tmp_path / "cache").exists()


@pytest.mark.cuda
def test_write_makes_no_blocking_call_and_waits_for_its_own_stream(tmp_path):
    expected = write(tmp_path / "host", "cpu", hidden(), PROMPTS[:4])
    recipe = speccache.Recipe(hidden(), {}, target=caches.TARGET)
    ready = [{n: t.cuda() for n, t in make_values(hidden(), p).items()} for p in PROMPTS[:4]]
    torch.cuda.synchronize()
    with (
        Writer(tmp_path / "gpu", PROMPTS[:4], recipe, max_reject_rate=1) as writer,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        for batch in writer.batches():
            torch.cuda.set_sync_debug_mode("error")
            try:
                for sample, values in zip(batch, ready, strict=True):
                    torch.cuda._sleep(50_000_000)
                    late = {name: tensor.clone() for name, tensor in values.items()}
                    writer.write(sample, late)
                    for tensor in late.values():
                        tensor.zero_()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert files_of(tmp_path / "gpu") == expected

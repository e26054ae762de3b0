"""Caches of seeded random values, written with no model."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
import xxhash

import speccache
from speccache import Field, Prompt
from speccache.plugin import HeadInfo, Norm, TargetInfo

REPOSITORY = Path(__file__).parents[2]
VOCABULARY, WIDTH = 50, 8
TARGET = TargetInfo(model_type="toy", num_layers=4, hidden_size=WIDTH, vocab_size=VOCABULARY)


def hidden(dtype="bfloat16", layers=(0, 2), width=WIDTH):
    return [
        Field(name="aux_hidden", dtype=dtype, shape=(width,), layers=layers),
        Field(name="last_hidden", dtype=dtype, shape=(width,)),
    ]


def topk(k=3, dtype="float16"):
    return [
        Field(name="topk_ids", dtype="uint16", shape=(k,)),
        Field(name="topk_logprobs", dtype=dtype, shape=(k,), attributes={"kind": "raw"}),
    ]


def make_prompts(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [
        Prompt(
            f"s{number}",
            random.integers(0, VOCABULARY, length),
            random.random(length) < 0.5,
            source=f"src{number % 2}",
        )
        for number, length in enumerate(lengths)
    ]


def make_values(fields, prompt):
    """What a producer would give. It depends on the prompt and the field alone."""
    values = {}
    for field in fields:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{prompt.id} {field.name}".encode()))
        layers = [sum(layer != "final" for layer in field.layers)] if field.layers else []
        shape = (len(prompt), *layers, *field.shape)
        if "float" in field.dtype:
            value = (torch.rand(shape, generator=generator) + 0.1).to(getattr(torch, field.dtype))
            value *= torch.randint(2, shape, generator=generator) * 2 - 1
        elif field.dtype == "bool":
            value = torch.rand(shape, generator=generator) < 0.5
        else:
            low = -1 if field.dtype.startswith("int") else 0
            value = torch.randint(low, VOCABULARY, shape, generator=generator)
        if field.name == "topk_logprobs":
            value = (-value.abs()).sort(descending=True).values
            filled = torch.randint(shape[1] + 1, (shape[0], 1), generator=generator)
            value[torch.arange(shape[1]) >= filled] = -torch.inf
        values[field.name] = value
    return values


def make_head(seed=0, width=WIDTH):
    generator = torch.Generator().manual_seed(seed)
    embedding = torch.randn(VOCABULARY, width, generator=generator).bfloat16()
    info = HeadInfo(num_logits=VOCABULARY, norm=Norm(kind="rms", epsilon=1e-6))
    return speccache.Head(info, embedding, embedding, norm_weight=embedding[0] + 2)


def write_cache(
    folder,
    prompts,
    fields=None,
    *,
    values=make_values,
    head=None,
    identity=None,
    environment=None,
    **options,
):
    """Write or resume a cache. Return the ids of the prompts that it asked for."""
    fields = hidden() if fields is None else fields
    recipe = speccache.Recipe(
        fields,
        identity or {},
        target=TARGET,
        head_bytes=1000 * bool(head),
        environment=environment or {},
    )
    asked = []
    with speccache.Writer(folder, prompts, recipe, **options) as writer:
        if writer.needs_head:
            writer.write_head(head)
        for batch in writer.batches():
            for prompt in batch:
                asked.append(prompt.id)
                writer.write(prompt, values(fields, prompt))
    return asked


class Crash(Exception):
    pass


def write_until(folder, prompts, sample_id, **options):
    """Leave the cache as a producer that fails at this sample would."""

    def values(fields, prompt):
        if prompt.id == sample_id:
            raise Crash
        return make_values(fields, prompt)

    try:
        write_cache(folder, prompts, values=values, **options)
    except Crash:
        return
    raise AssertionError(f"{sample_id} was never asked for")


def files_of(folder, *, runs=False):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file() and (runs or path.relative_to(folder).parts[0] != "runs")
    }


def flip_bit(path, offset, bit=0):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ (1 << bit)]))


def reseal(path, edit):
    """Edit a document as another writer might have written it, with a right checksum."""
    members = json.loads(path.read_bytes())
    del members["checksum"]
    edit(members)
    body = json.dumps(members)[1:].encode()
    path.write_bytes(b'{"checksum": "%s",\n' % xxhash.xxh3_128_hexdigest(body).encode() + body)


def same_bits(first, second):
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(
        *(
            t.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
            for t in (first, second)
        )
    )

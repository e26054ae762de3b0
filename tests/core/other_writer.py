"""A writer made from spec/format.md alone, which takes every freedom that the text leaves.

It shares no code with the library. `change(name, value)` sees each piece, and may break it.
"""

import json

import numpy as np
import pyarrow as pa
import xxhash

from spec.golden import values

FIELDS = [
    {"name": "topk_logprobs", "dtype": "float32", "shape": [values.TOP_K]},
    {"name": "loss_mask", "dtype": "bool", "shape": []},
    {"name": "last_hidden", "dtype": "float16", "shape": [values.WIDTH]},
    {"name": "topk_ids", "dtype": "int32", "shape": [values.TOP_K]},
    {"name": "input_ids", "dtype": "int64", "shape": []},
]
PLAN = "0123456789abcdef" * 2
LATER = {"from_a_later_version": [1]}
BATCH_TOKENS, CHUNK_TOKENS = 100, 70
SHARD = "shards/000000.arrow"
INDEX_TYPES = {
    "id": pa.utf8(),
    "source": pa.utf8(),
    "length": pa.uint32(),
    "supervised": pa.uint32(),
    "hash": pa.binary(16),
    "shard": pa.uint32(),
    "record_offset": pa.uint64(),
    "record_size": pa.uint32(),
    "record_checksum": pa.binary(8),
}


def write(folder, change=lambda name, value: None):
    def changed(name, value):
        result = change(name, value)
        return result if isinstance(result, type(value)) else value

    def document(name, members):
        start = {"format": "speccache", "format_version": 1, "required_features": []}
        copy = json.loads(json.dumps(members | start | LATER))
        body = json.dumps(changed(name, copy))[1:].encode()
        return b'{"checksum": "%s",\n' % xxhash.xxh3_128_hexdigest(body).encode() + body

    samples = [values.sample(number) for number in range(len(values.SAMPLES))]
    shard, header, records, lines = _shard(samples, changed)
    rows = [
        {
            **{name: record[name] for name in ("id", "source", "supervised")},
            "length": sum(record["chunks"]),
            "hash": bytes.fromhex(record["hash"]),
            "shard": 0,
            "record_offset": shard.index(line),
            "record_size": len(line),
            "record_checksum": xxhash.xxh3_64_digest(line),
        }
        for record, line in zip(records, lines, strict=True)
    ]
    schema = pa.schema([pa.field(name, kind, False) for name, kind in INDEX_TYPES.items()])
    index = _arrow_file([pa.RecordBatch.from_pylist([row], schema) for row in rows])

    fields = [field | {"layers": None, "attributes": {}} for field in FIELDS]
    meaning = [f | {"dtype": "int64"} if "int" in f["dtype"] else f for f in fields]
    spelt = json.dumps(sorted(meaning, key=lambda f: f["name"]), sort_keys=True).replace(" ", "")
    totals = {
        "samples": len(rows),
        "tokens": sum(row["length"] for row in rows),
        "supervised_tokens": sum(row["supervised"] for row in rows),
        "rejected": 0,
    }
    summary = {"id": PLAN, "identity": {}, "origin": {}}
    contents = {"fields": [f | LATER for f in fields], "target": None, "tokenizer": None}
    plan = {
        **summary,
        **contents,
        **dict.fromkeys(("has_head", "generates", "bytes_are_upper_bound"), False),
        **dict.fromkeys(("shard_tokens", "forward_tokens", "planned_bytes"), 1000),
        "codec": header["codec"],
        "totals": totals,
        "input_counts": {},
        "input_reject_reasons": {},
        "input_warnings": [],
        "shards": [{"samples": 3, "rejects": 0, "tokens": totals["tokens"], "prompts": PLAN}],
    }
    files = {"plan.json": document("plan", plan), "index.arrow": index, "rejects.jsonl": b""}
    files = changed("files", files | {"later/notes.txt": b"A file of a later version.\n"})
    entry = {name: header[name] for name in ("plan", "codec", "samples", "body_bytes")} | LATER
    tail_checksum = xxhash.xxh3_128_hexdigest(shard[header["body_bytes"] :])
    hashes = b"".join(row["hash"] for row in rows)
    manifest = {
        **contents,
        "digest": xxhash.xxh3_128_hexdigest(spelt.encode() + b"\n" + hashes),
        "totals": totals,
        "head": None,
        "plans": [summary],
        "files": [
            {"path": path, "bytes": len(data), "checksum": xxhash.xxh3_128_hexdigest(data)}
            for path, data in files.items()
        ],
        "shards": [entry | {"path": SHARD, "bytes": len(shard), "tail_checksum": tail_checksum}],
    }
    for path, data in (
        files | {SHARD: shard, "manifest.json": document("manifest", manifest)}
    ).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def _shard(samples, changed):
    groups = [
        [
            changed("batch", _batch(sample, slice(start, start + BATCH_TOKENS)))
            for start in range(0, len(sample["input_ids"]), BATCH_TOKENS)
        ]
        for sample in samples
    ]
    batches = [batch for group in groups for batch in group]
    # The body is the same with any tail, so a first writing tells where the buffers lie.
    body = pa.py_buffer(_arrow_file(batches))
    reader, records, first_batch = pa.ipc.open_file(body), [], 0
    for (name, source, _), sample, group in zip(values.SAMPLES, samples, groups, strict=True):
        chunks = [
            chunk
            for number in range(first_batch, first_batch + len(group))
            for chunk in _chunks(body, reader.get_batch(number))
        ]
        record = {
            "id": name,
            "source": source,
            "supervised": int(sample["loss_mask"].sum()),
            "hash": _hash(sample),
            "batch": first_batch,
            "chunks": [tokens for tokens, _ in chunks],
            "blocks": [blocks for _, blocks in chunks],
            "attributes": {},
        }
        records.append(changed("record", record | LATER))
        first_batch += len(group)
    blocks = [block for record in records for chunk in record["blocks"] for block in chunk]
    is_framing = np.ones(max(offset + size for offset, size, _ in blocks), np.bool_)
    for offset, size, _ in blocks:
        is_framing[offset : offset + size] = False
    framing = np.frombuffer(body, np.uint8, len(is_framing))[is_framing]
    header = {
        "plan": PLAN,
        "number": 0,
        "codec": {"name": "raw", "settings": LATER},
        "samples": len(records),
        "rejects": 0,
        "body_bytes": len(is_framing),
        "framing_checksum": xxhash.xxh3_128_hexdigest(framing),
    }
    header = changed("header", header | LATER)
    lines = [json.dumps(line).encode() for line in [header, *records]]
    text = b"".join(line + b"\n" for line in lines)
    metadata = {
        "later": "",
        "speccache.checksum": xxhash.xxh3_128_hexdigest(text),
        "speccache.description": text,
    }
    return _arrow_file(batches, metadata), header, records, lines[1:]


def _batch(sample, rows):
    arrays = []
    filled = np.isfinite(sample["topk_logprobs"][rows])
    for field in FIELDS:
        stored = sample[field["name"]][rows].astype(field["dtype"].replace("bool", "uint8"))
        item = pa.field("item", pa.from_numpy_dtype(stored.dtype), False)
        if field["name"].startswith("topk"):
            ends = pa.array([0, *filled.sum(1).cumsum()], pa.int32())
            arrays.append(pa.ListArray.from_arrays(ends, stored[filled], pa.list_(item)))
        elif field["shape"]:
            kind = pa.list_(item, field["shape"][0])
            arrays.append(pa.FixedSizeListArray.from_arrays(pa.array(stored.ravel()), type=kind))
        else:
            arrays.append(pa.array(stored))
    schema = [pa.field(f["name"], a.type, False) for f, a in zip(FIELDS, arrays, strict=True)]
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(schema))


def _chunks(body, batch):
    def block(buffer, start, stop):
        offset = buffer.address - body.address + start if stop > start else 0
        return [offset, stop - start, xxhash.xxh3_64_hexdigest(body[offset:][: stop - start])]

    for low in range(0, len(batch), CHUNK_TOKENS):
        high, blocks = min(low + CHUNK_TOKENS, len(batch)), []
        for field, array in zip(FIELDS, batch.columns, strict=True):
            size, buffers = np.dtype(field["dtype"]).itemsize, array.buffers()
            if field["name"].startswith("topk"):
                ends = array.offsets.to_pylist()
                blocks.append(block(buffers[1], 4 * low, 4 * high + 4))
                blocks.append(block(buffers[-1], size * ends[low], size * ends[high]))
            else:
                size *= int(np.prod(field["shape"]))
                blocks.append(block(buffers[-1], size * low, size * high))
        yield high - low, blocks


def _hash(sample):
    pieces = []
    for field in sorted(FIELDS, key=lambda field: field["name"]):
        read = sample[field["name"]].astype("int64" if "int" in field["dtype"] else field["dtype"])
        pieces += [read[t : t + 256].tobytes() for t in range(0, len(read), 256)]
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_64_digest, pieces)))


def _arrow_file(batches, last_metadata=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
        if last_metadata:
            writer.write_batch(pa.RecordBatch.from_pylist([], batches[0].schema), last_metadata)
    return sink.getvalue().to_pybytes()

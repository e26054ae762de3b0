"""Sparse JSONL dumps as people have them."""

import gzip
import json
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import speccache
from speccache_peers.formats import sparse_decoding
from tests.formats.helpers import Listener, validate
from tests.support.caches import files_of
from tests.support.commands import finish, python, run

HALF, QUARTER = math.log(0.5), math.log(0.25)


def record(name="r", **members):
    plain = {"prompt_ids": [7], "gen_ids": [8], "topk_tok": [[8, 9]], "topk_lp": [[HALF, HALF]]}
    return json.dumps({"id": name, **plain, **members})


def save(path, lines, encoding="utf-8", ending="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = "".join(line + ending for line in lines).encode(encoding)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)


def test_a_messy_dump_reads_as_the_policy_that_it_holds(tmp_path):
    dump = tmp_path / "dump"
    messy = record(
        "messy",
        source="code",
        prompt_ids=[5, 0],
        gen_ids=[0, 3, 4, 6],
        topk_tok=[[0], [1, 3, -1], [2, 0, 4, 9]],
        topk_lp=[[0], [HALF, HALF, -math.inf], [QUARTER, QUARTER, HALF, -1e30]],
    )
    save(dump / "part-10.jsonl", [record("last"), "", messy], "utf-8-sig", "\r\n")
    save(dump / "part-2.jsonl.gz", [record(2)])
    save(dump / "a" / "deep" / "x.jsonl", [record("first")], "utf-16")
    save(dump / ".sparse_cache" / "x.jsonl", [record("hidden")])
    save(dump / "idle.jsonl", [])
    before = files_of(dump)
    dataset = speccache.Dataset(dump, local_cache=tmp_path / "decoded")
    assert dataset.ids == ("first", "2", "last", "messy")
    assert dataset.sources == ("", "", "", "code")
    sample, no = dataset[3], -math.inf
    assert sample["input_ids"].tolist() == [5, 0, 0, 3, 4]
    assert sample["loss_mask"].tolist() == [False, False, True, True, True]
    assert sample["topk_ids"].tolist() == [[0] * 4, [0] * 4, [1, 3, 0, 0], [4, 2, 0, 0], [0] * 4]
    rows = [[no] * 4, [0, no, no, no], [HALF, HALF, no, no], [HALF, QUARTER, QUARTER, no], [no] * 4]
    assert torch.equal(sample["topk_logprobs"], torch.tensor(rows))
    assert dataset[0]["topk_ids"].tolist() == [[8, 9, 0, 0], [0] * 4]
    empty, cut = validate(dump).warnings
    assert "idle.jsonl" in empty and "cut to the shortest" in cut
    assert files_of(dump) == before


BAD = [
    ("{not json", "is not JSON"),
    ("[1]", "no JSON object"),
    (record(gen_ids=None), "no list gen_ids"),
    (record(gen_ids=[]), "no generated token"),
    (record(gen_ids=[8.5]), "integers in prompt_ids or gen_ids"),
    (record(gen_ids=[-8]), "out of range"),
    (record(gen_ids=[10**30]), "out of range"),
    (record(topk_tok=[[8]]), "differ in length"),
    (record(topk_tok=[8]), "no list"),
    (record(topk_lp=[[math.nan, HALF]]), "NaN"),
    (record(topk_lp=[[0.5, 0.5]]), "above 0"),
    (record(topk_lp=[[None, HALF]]), "numbers in topk_lp"),
]


def test_bad_records_are_listed_by_line_and_the_rest_converts(tmp_path):
    save(tmp_path / "dump" / "a.jsonl", [line for line, _ in BAD] + [record()] * (19 * len(BAD)))
    problems = validate(tmp_path / "dump").problems
    for number, (problem, (_, cause)) in enumerate(zip(problems, BAD, strict=True), 1):
        assert problem.cause.startswith(f"line {number} ") and cause in problem.cause
    report = speccache.convert(tmp_path / "dump", tmp_path / "out")
    assert (report["samples"], report["rejected"]) == (19 * len(BAD), len(BAD))
    assert "line 12 " in (tmp_path / "out" / "rejects.jsonl").read_text()


@pytest.mark.parametrize("fault", ["records", "shards"])
def test_past_five_percent_nothing_is_published(fault, tmp_path, monkeypatch):
    dump, decoded = tmp_path / "dump", tmp_path / "decoded"
    for number in range(20):
        save(dump / f"{number}.jsonl.gz", ["{" if fault == "records" and number < 2 else record()])
    if fault == "shards":
        os.truncate(dump / "0.jsonl.gz", 30)
        (dump / "1.jsonl.gz").write_bytes((dump / "1.jsonl.gz").read_bytes()[:-8] + bytes(8))
    said = run("convert", dump, tmp_path / "out", "--local-cache", decoded, code=1).stderr
    assert {"records": "2 bad records of 20", "shards": "2 damaged shards of 20"}[fault] in said
    assert not (tmp_path / "out").exists()
    assert not [path for path in decoded.iterdir() if path.is_dir()]
    with monkeypatch.context() as patch:
        patch.setattr(sparse_decoding, "parse_record", None)
        problems = validate(dump, local_cache=decoded).problems
    assert [problem.file for problem in problems] == ["0.jsonl.gz", "1.jsonl.gz"]
    assert len(speccache.Dataset(dump, local_cache=decoded, max_reject_rate=0.1)) == 18
    with pytest.raises(speccache.DamagedCacheError, match="the limit for each is 5%"):
        speccache.Dataset(dump, local_cache=decoded)


def test_one_rank_decodes_while_the_others_wait(tmp_path, monkeypatch):
    save(tmp_path / "dump" / "a.jsonl", [record()] * 3)
    waiting, decoders, decode = threading.Semaphore(0), [], sparse_decoding._decode

    def decode_once_all_wait(*arguments):
        decoders.append(all(waiting.acquire(timeout=60) for _ in range(3)))
        decode(*arguments)

    def inspect(_):
        reporter = Listener()
        reporter.note = lambda message: message.startswith("Waiting") and waiting.release()
        options = {"local_cache": tmp_path / "decoded", "reporter": reporter, "dry_run": True}
        return speccache.convert(tmp_path / "dump", tmp_path / "out", **options)["samples"]

    monkeypatch.setattr(sparse_decoding, "_decode", decode_once_all_wait)
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(inspect, range(4))) == [3] * 4
    assert decoders == [True]


def test_a_rank_takes_over_from_one_that_was_killed(tmp_path):
    save(tmp_path / "dump" / "a.jsonl", [record()] * 3)
    dying = (
        "from speccache.foreign.folder import Declared, ForeignFolder; "
        "import os, sys, pathlib; dump = pathlib.Path(sys.argv[1]); "
        "said = Declared(local_cache=sys.argv[2]); "
        "ForeignFolder('', dump, said).derive("
        "'modelopt-sparse-2', ['a.jsonl'], lambda out: os._exit(9))"
    )
    with python("-c", dying, tmp_path / "dump", tmp_path / "decoded") as process:
        finish(process, 9)
    assert len(list((tmp_path / "decoded").glob("*.tmp"))) == 1
    assert len(speccache.Dataset(tmp_path / "dump", local_cache=tmp_path / "decoded")) == 3
    assert not list((tmp_path / "decoded").glob("*.tmp"))


def test_the_decoded_copy_follows_the_dump_and_is_checked(tmp_path):
    dump, decoded = tmp_path / "dump", tmp_path / "decoded"
    for count in (1, 2):
        save(dump / "a.jsonl", [record()] * count)
        dataset = speccache.Dataset(dump, local_cache=decoded)
        assert len(dataset) == count
    for values in decoded.glob("*/values.bin"):
        values.write_bytes(b"\x01" + values.read_bytes()[1:])
    with pytest.raises(speccache.DamagedCacheError, match="decoded copy"):
        dataset[0]
    with pytest.raises(speccache.StorageError, match="--local-cache"):
        speccache.Dataset(dump, local_cache=dump / "a.jsonl")

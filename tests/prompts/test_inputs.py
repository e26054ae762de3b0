"""Containers, encodings, folders and splits."""

import gzip
import json
import os
from importlib import metadata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from speccache import PreflightError, UsageError
from speccache_prompts.inputs import json_stream
from tests.prompts.helpers import (
    TOOLS,
    assistant,
    call,
    chat,
    jsonl,
    numbered_rows,
    prepare,
    read,
    source_for,
)

ROWS = numbered_rows(6)
LINES = jsonl(ROWS)
ARRAY = json.dumps(ROWS, indent=1, ensure_ascii=False)


def table_bytes(write, rows=ROWS):
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(rows)
    with write(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


CONTAINERS = {
    "array": ARRAY.encode(),
    "one-line array": json.dumps(ROWS).encode(),
    "gzip": gzip.compress(LINES.encode()),
    "gzip array": gzip.compress(ARRAY.encode()),
    "zstd": zstandard.compress(LINES.encode()),
    "zstd array": zstandard.compress(ARRAY.encode("utf-16")),
    "parquet": table_bytes(pq.ParquetWriter),
    "arrow file": table_bytes(pa.ipc.new_file),
    "arrow stream": table_bytes(pa.ipc.new_stream),
}
SAVED = {
    "bom": LINES.encode("utf-8-sig"),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \t\n")).encode(),
    "no last line break": LINES.strip().encode(),
    "utf-16": LINES.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": LINES.encode("utf-16-be"),
    "utf-32": LINES.encode("utf-32"),
    "joined with boms": b"".join(jsonl([row]).encode("utf-8-sig") for row in ROWS),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "zstd frames": b"".join(zstandard.compress(jsonl([row]).encode()) for row in ROWS),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def answer_numbers(result):
    return [
        int(sample[0].removeprefix("Answer ").partition(".")[0]) for sample in result.supervised
    ]


@pytest.mark.parametrize("form", CONTAINERS | SAVED)
def test_every_form_gives_the_same_prompts(model, tmp_path, monkeypatch, form):
    clean = prepare(model, ROWS)
    monkeypatch.setattr(json_stream, "_CHUNK", 37)
    result = read(model, write(tmp_path / "data", (CONTAINERS | SAVED)[form]))
    assert answer_numbers(result) == list(range(6))
    assert (result.values, result.counts, result.warnings) == (clean.values, clean.counts, "")


@pytest.mark.parametrize("form", CONTAINERS)
@pytest.mark.parametrize("kept", [0.5, 0.95])
def test_a_truncated_file_is_named(model, tmp_path, form, kept):
    content = CONTAINERS[form]
    data = write(tmp_path / "cut.bin", content[: int(len(content) * kept)])
    with pytest.raises(UsageError, match=r"cut\.bin.*truncated"):
        read(model, data)


def test_truncated_and_empty_jsonl_files_are_named(model, tmp_path):
    write(tmp_path / "data" / "cut.jsonl", jsonl(numbered_rows(30))[:-20])
    write(tmp_path / "data" / "nothing.jsonl", "")
    result = read(model, tmp_path / "data")
    assert [(reject.file, reject.line) for reject in result.rejects] == [("cut.jsonl", 30)]
    assert "cut.jsonl: the file ends in the middle" in result.warnings
    assert "nothing.jsonl is empty" in result.warnings
    with pytest.raises(PreflightError, match=r"no rows in .*nothing\.jsonl"):
        read(model, tmp_path / "data" / "nothing.jsonl")


def test_a_broken_first_line_costs_one_row(model):
    result = prepare(model, ['{"messages": [', *numbered_rows(20)])
    assert ([reject.line for reject in result.rejects], len(result.prompts)) == ([1], 20)


def test_errors_in_an_array_have_their_line(model, tmp_path):
    good = json.dumps(ROWS[0])
    data = write(tmp_path / "a.json", f"[\n{good},\n\n7,\n{good}]")
    assert [reject.line for reject in read(model, data, max_reject_rate=1).rejects] == [4]
    with pytest.raises(UsageError, match=r"a\.json, line 3: not valid JSON"):
        read(model, write(data, f"[\n{good},\n{{oops}},\n{good}]"))
    with pytest.raises(UsageError, match="limit of 100 levels"):
        read(model, write(data, "[" * 100_000))


def test_a_legacy_code_page_is_named_and_not_guessed(model, tmp_path):
    data = write(tmp_path / "a.jsonl", jsonl([chat("caf\u00e9", "A")]).encode("cp1252"))
    with pytest.raises(PreflightError, match="save it as UTF-8"):
        read(model, data)


def test_a_table_adds_no_nulls_to_tool_arguments(model_with, tmp_path):
    rows = [chat("Q", assistant("", tool_calls=[call("f", {key: 1}, "c")])) for key in "ab"]
    data = write(tmp_path / "a.parquet", table_bytes(pq.ParquetWriter, rows))
    assert read(model_with(TOOLS), data).supervised == [
        ['[c f {"a": 1}]<|end|>'],
        ['[c f {"b": 1}]<|end|>'],
    ]


def test_folders_globs_and_repeats_are_read_in_order(model, tmp_path):
    folder = tmp_path / "data [1]"
    write(folder / "b" / "deep" / "x.jsonl.gz", gzip.compress(jsonl(ROWS[2:4]).encode()))
    write(folder / "c.parquet", table_bytes(pq.ParquetWriter, ROWS[4:]))
    write(folder / "a.jsonl", jsonl(ROWS[:2]))
    for other in ("README.md", ".hidden/a.jsonl", "notes.csv", "cache/plan.json"):
        write(folder / other, "not rows")
    result = read(model, folder, out=folder / "cache")
    names = ["a.jsonl"] * 2 + ["b/deep/x.jsonl.gz"] * 2 + ["c.parquet"] * len(ROWS[4:])
    named = [row | {"source": name} for row, name in zip(ROWS, names, strict=True)]
    assert result.values == prepare(model, named).values
    assert "1 file(s) beside the data were not read, such as notes.csv" in result.warnings
    assert answer_numbers(read(model, f"{tmp_path}/data*/**/*.jsonl*")) == [0, 1, 2, 3]
    assert answer_numbers(read(model, [folder / "c.parquet", folder / "a.jsonl"])) == [4, 5, 0, 1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gone.jsonl", "no such file"), ("*.jsonl", "matches no"), ("pipe", "Save it to a file")],
)
def test_data_that_is_not_there_is_refused_at_once(model, tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match=cause):
        source_for(model, tmp_path / name)


def test_a_git_lfs_pointer_is_called_one(model, tmp_path):
    with pytest.raises(UsageError, match="git lfs pull"):
        read(model, write(tmp_path / "a.parquet", "version https://git-lfs.github.com/spec/v1\n"))


def test_limit_takes_the_first_rows_or_a_seeded_draw(model):
    rows = numbered_rows(200)
    assert answer_numbers(prepare(model, rows, limit=3)) == [0, 1, 2]
    first, again, other = (prepare(model, rows, limit=20, seed=seed) for seed in (1, 1, 2))
    drawn = answer_numbers(first)
    assert drawn == sorted(set(drawn)) == answer_numbers(again) != answer_numbers(other)
    assert len(drawn) == 20 and drawn[0] < 50 and drawn[-1] > 150
    assert [prompt.id for prompt in first.prompts] == [f"row-{n + 1}" for n in drawn]


SLICES = {
    "train": [0, 1, 2, 3, 4, 5],
    "train[4:]": [4, 5],
    "train[1:-3]": [1, 2],
    "train[:50%]": [0, 1, 2],
}


@pytest.mark.parametrize("split", SLICES)
def test_a_slice_of_a_file(model, split):
    assert answer_numbers(prepare(model, ROWS, split=split)) == SLICES[split]


def test_a_split_that_a_file_cannot_have_is_refused(model):
    with pytest.raises(UsageError, match="Leave --split out"):
        prepare(model, ROWS, split="test")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    return library


def data_set_folder(folder):
    write(folder / "train.jsonl", LINES)
    write(folder / "test.jsonl", jsonl(numbered_rows(8)[6:]))
    return folder


def test_splits_of_a_data_set_folder(model, tmp_path, datasets):
    folder = data_set_folder(tmp_path / "set")
    for split, expected in {**SLICES, "test": [6, 7], "test+train[:1]": [6, 7, 0]}.items():
        assert answer_numbers(read(model, folder, split=split)) == expected
    with pytest.raises(UsageError, match=r"split 'dev'.*train"):
        read(model, folder, split="dev")
    assert "test.jsonl, which looks held out" in read(model, folder).warnings


def test_a_data_set_is_identified_by_content(model, tmp_path, datasets):
    def identity(folder):
        return source_for(model, folder, split="train").identify({})["data"]

    folder = data_set_folder(tmp_path / "set")
    before = identity(folder)
    assert identity(data_set_folder(tmp_path / "moved")) == before
    # The library tells a changed file by its modification time alone.
    times = (folder / "train.jsonl").stat()
    write(folder / "train.jsonl", LINES.replace("Answer 3", "Answer 9"))
    os.utime(folder / "train.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert identity(folder) != before
    assert 9 in answer_numbers(read(model, folder, split="train"))


def test_a_data_set_that_was_saved_to_disk(model, tmp_path, datasets):
    parts = {"train": ROWS[:4], "test": ROWS[4:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    saved.save_to_disk(tmp_path / "set")
    assert answer_numbers(read(model, tmp_path / "set", split="test[1:]")) == [5]
    assert answer_numbers(read(model, tmp_path / "set" / "train")) == [0, 1, 2, 3]


def test_a_hub_name_goes_to_the_library(model, tmp_path, datasets, monkeypatch):
    folder, real, asked = data_set_folder(tmp_path / "set"), datasets.load_dataset, []

    def load_dataset(name, configuration, **options):
        asked.append((name, configuration))
        return real(str(folder), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert answer_numbers(read(model, "owner/chats:en", split="train[4:]")) == [4, 5]
    assert asked == [("owner/chats", "en")]


@pytest.mark.parametrize(
    ("data", "remedy"),
    [("s3://bucket/rows.jsonl", "s3://bucket/rows.jsonl is a URL"), ("a.jsonl,b.jsonl", "repeat")],
)
def test_data_that_is_no_path_is_told_what_to_give(model, data, remedy):
    with pytest.raises(UsageError, match=remedy):
        source_for(model, data)


def test_a_missing_extra_gives_the_install_command(model, monkeypatch):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "0.1" if n == "datasets" else real(n))
    with pytest.raises(UsageError, match=r"No path owner/chats exists.*pip install.*'datasets>="):
        source_for(model, "owner/chats", split="train")


def test_a_data_set_keeps_free_form_tool_arguments(model_with, tmp_path, datasets):
    model = model_with(TOOLS)
    for name, forms in {
        "mixed": [{"a": 1}, '{"b": 2}'],
        "numbers": [{"a": 1}, {"a": 2.5}],
        "dates": [{"day": "2024-01-02"}, {"day": "2024-01-03"}],
    }.items():
        rows = [chat("2024-01-02", assistant("", tool_calls=[call("f", a, "c")])) for a in forms]
        write(tmp_path / name / "train.jsonl", jsonl(rows))
        assert read(model, tmp_path / name, split="train").texts == prepare(model, rows).texts


def test_json_columns_of_a_table_are_decoded(model, tmp_path, datasets):
    rows = [chat("Q", "A"), chat("Q", assistant("B", weight=1))]
    rows.append(chat("Q", assistant([{"type": "text", "text": "C"}])))
    write(tmp_path / "set" / "train.jsonl", jsonl(rows))
    loaded = datasets.load_dataset(str(tmp_path / "set"), split="train")
    assert "arrow.json" in str(loaded.data.schema)
    loaded.to_parquet(tmp_path / "a.parquet")
    loaded.save_to_disk(tmp_path / "saved")
    for data in ("a.parquet", "saved"):
        assert read(model, tmp_path / data).values == prepare(model, rows).values


def test_data_that_is_given_twice_is_kept_with_a_warning(model, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    first, other, copy = folder / "a.jsonl", folder / "b.jsonl", tmp_path / "copy.jsonl"
    for file, text in ((first, "A"), (other, "B"), (copy, "A")):
        file.write_text(jsonl([{"text": text}]))
    assert not read(model, folder).warnings
    for data in ([first, first], [folder, first], [first, copy]):
        result = read(model, [str(path) for path in data])
        assert result.texts.count("<s>A") == 2
        assert f"repeat an earlier one byte for byte, first {data[1].name}" in result.warnings

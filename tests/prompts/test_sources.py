"""The default source of a row, and rows of segments."""

from tests.prompts.helpers import jsonl, prepare, read


def save(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl(rows))
    return path


def sources_of(model, data, **settings):
    return [prompt.source for prompt in read(model, data, **settings).prompts]


def test_several_files_name_their_rows(model, tmp_path):
    row = {"text": "Hello there"}
    code = save(tmp_path / "data/code/train.jsonl", row, row | {"source": "own"})
    chat = save(tmp_path / "data/chat/train.jsonl", row)
    math = save(tmp_path / "math.jsonl", row)
    assert sources_of(model, [code]) == ["", "own"]
    assert sources_of(model, [math, math]) == ["", ""]
    assert sources_of(model, [code, math]) == ["train.jsonl", "own", "math.jsonl"]
    apart = ["chat/train.jsonl", "code/train.jsonl", "own"]
    for data in ([chat, code], [chat.parent, code.parent], tmp_path / "data"):
        assert sources_of(model, data) == apart


def test_a_resume_keeps_the_first_runs_sources(model, tmp_path):
    files = [save(tmp_path / f"{name}.jsonl", {"text": name}) for name in ("yes", "Paris")]
    identity = read(model, files).identity
    files[0] = files[0].rename(tmp_path / "renamed.jsonl")
    resumed = read(model, files, pinned=identity)
    assert resumed.identity == identity
    assert [prompt.source for prompt in resumed.prompts] == ["yes.jsonl", "Paris.jsonl"]
    del identity["sources"]
    resumed = read(model, files, pinned=identity)
    assert resumed.identity == identity and {prompt.source for prompt in resumed.prompts} == {""}


def test_segments(model):
    parts = [
        {"label": False, "text": "<|turn|>user\nHello"},
        {"label": True, "text": " yes<|end|>"},
    ]
    result = prepare(model, [{"segments": parts}])
    assert result.marked == ["<|turn|>user\nHello[[ yes<|end|>]]"] and not result.warnings
    assert prepare(model, [{"segments": parts}], generate=True).texts == ["<|turn|>user\nHello"]
    foreign = [part | {"text": "[INST]"} for part in parts]
    assert "another model" in prepare(model, [{"segments": foreign}]).warnings
    bad = {
        "do not spell": [parts[1] | {"input_ids": [20]}],
        "needs a 'text'": [{"text": "yes"}],
        "a key other than": [parts[1] | {"weight": 2}],
        "not a list": [],
    }
    rows = [{"segments": given} for given in (parts, *bad.values())]
    for reason, reject in zip(bad, prepare(model, rows, max_reject_rate=1).rejects, strict=True):
        assert reason in reject.reason

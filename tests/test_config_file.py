import datetime

import pytest

from speccache import CaptureSettings, UsageError
from speccache.capturing.config_file import load_config, parse_option_value
from speccache.cli.flags import parse_option

CONFIG = """\
model: owner/name  # a comment
data:
  - caf\u00e9.jsonl
out: cache
max-length: 4096
mask_reasoning: yes
layers: [1, -1, final]
template-options:
  enable_thinking: false
seed:
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.yaml")

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \t\n"])
def test_settings_however_the_file_is_saved(load, encoding, newline):
    values = load(CONFIG.replace("\n", newline), encoding)
    assert values == {
        "model": "owner/name",
        "data": ("caf\u00e9.jsonl",),
        "out": "cache",
        "max_length": 4096,
        "mask_reasoning": True,
        "layers": (1, -1, "final"),
        "template_options": {"enable_thinking": False},
    }
    assert CaptureSettings.parse(values).layers == (1, -1, "final")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("seed: 010", 10),
        ("revision: 1e10", "1e10"),
        ("revision: 0123456", "0123456"),
        ("revision: 1.10", "1.10"),
        ("split: no", "no"),
        ("split: train[4096:]", "train[4096:]"),
        ("out: 2026-01-02", "2026-01-02"),
        ("out: 12:30", "12:30"),
        ("layers: 1,8,14", (1, 8, 14)),
        ("max-reject-rate: 1e-2", 0.01),
        ("--limit: 5", 5),
        ("template_date: 2026-01-02", datetime.date(2026, 1, 2)),
        (
            "template_options: {a: 2026-01-02, b: 1e3, c: '1', d: 1, e: Off, on: ~, f: 007}",
            {"a": "2026-01-02", "b": 1000.0, "c": "1", "d": 1, "e": False, "on": None, "f": "007"},
        ),
    ],
)
def test_a_value_means_what_it_would_as_a_flag(load, line, value):
    assert list(load(line).values()) == [value]


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_an_empty_file_sets_nothing(load, text):
    assert load(text) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("out: a\nmax_lenght: 5", "line 2: unknown key 'max_lenght'. Did you mean 'max_length'"),
        ("enable_thinking: false", "template_options"),
        ("max-length: 1\nmax_length: 2", "line 2: 'max_length' is already set on line 1"),
        ("template_options:\n  a: 1\n  a: 2", "line 3: 'a' is already set"),
        ("template_options: {enable_thinking:false}", "is no name"),
        ("template_options:\n\u00a0\u00a0a: 1", "plain spaces"),
        ("out: a\nlimit: many", "line 2: limit"),
        ("out: a\nlimit:\u00a05\nseed: 1", "key from line 2, could not find expected ':'"),
        ("template_date: 1/2/2026", "write it like"),
        ("template_options:\n  enable_thinking:\nout: a", "line 2: 'enable_thinking' has no value"),
        ("limit: true", "line 1: limit"),
        ("out: a\n  limit", "runs over several lines"),
        ("out: \u201ccache\u201d", "typographic quotes"),
        ("data:\n\t- a", "line 2: not valid YAML"),
        ("data: *.jsonl", "single quotes"),
        ('out: "C:\\new"', "single quotes"),
        ("- a\n- b", "'key: value' lines"),
        ("out: a\n---\nout: b", "line 3: a second YAML document"),
        ("out: !env HOME", "tag"),
        ("data: &a [*a]", "alias holds itself"),
        ("out: \x07", "U+0007"),
        ("model: " + "\u00e9" * 40 + "\nout: \x07\nseed: 1\n\n", "line 2: control character"),
        pytest.param("data: " + "[" * 200_000, "nest", id="deep"),
    ],
)
def test_a_fault_names_the_file_and_its_cause(load, text, cause):
    with pytest.raises(UsageError, match=r"run\.yaml") as caught:
        load(text)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, False) for text in ("false", "False", "no", "off", "OFF")],
        *[(text, True) for text in ("true", "yes", "On")],
        *[(text, text) for text in ("none", "None", "low", "007", "NaN", "2026-01-02")],
        *[("null", None), ("0", 0), ("-2", -2), ("1e3", 1000.0), ('"off"', "off")],
        ('{"a": [1, false, "no", null]}', {"a": [1, False, "no", None]}),
    ],
)
def test_an_option_means_the_same_as_a_flag_and_in_a_file(load, text, value):
    assert repr(parse_option("template_options", f"a={text}")) == repr(("a", value))
    assert repr(load(f"template_options:\n  a: {text}")["template_options"]["a"]) == repr(value)


@pytest.mark.parametrize("text", ["", "[INST]", " a ", "[" * 100_000], ids=lambda text: text[:6])
def test_an_option_that_is_no_json_is_text(text):
    assert parse_option_value(text) == text


TEXT = "role:\t{{ role }}  \nname\t# no comment\t\n \nend \u00a0\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_tabs_and_trailing_spaces_in_a_value_are_kept(load, newline):
    block = "".join(f"    {line}\n" for line in TEXT.splitlines())
    text = f"template_options:\n  a: |\n{block}  b: 'x:\ty\t# z '\n  c: \"x:\ty\"\n  d: x\ty\n"
    values = load((text + f"chat_template: |\n{block}").replace("\n", newline))
    assert values["template_options"] == {"a": TEXT, "b": "x:\ty\t# z ", "c": "x:\ty", "d": "x\ty"}
    assert values["chat_template"] == TEXT


def test_tabs_around_a_value_are_white_space(load):
    assert load("out:\tcache\t# a comment\nlimit: 5\t\n") == {"out": "cache", "limit": 5}

import io

import pytest

from speccache import UsageError
from speccache.plugin import open_text
from speccache.text import read_text

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


class Trickle(io.RawIOBase):
    """A stream that cannot seek and gives a byte at a time, as a pipe may."""

    def __init__(self, content):
        self._content = io.BytesIO(content)

    def read(self, size=-1):
        return self._content.read(1)


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_to_save_gives_the_same_text(encoding, mark, newline):
    for text in ("a", "a: caf\u00e9\nb: \U0001f600\u2028\n", "{" + "\u4e00\u4e2d" * 3000 + "}\n"):
        saved = (mark + text.replace("\n", newline)).encode(encoding)
        assert open_text(io.BytesIO(saved)).read() == text
        assert open_text(Trickle(saved)).read() == text


def test_empty_text_and_stray_zero_bytes_are_utf8():
    for text in ("", '{"a": 1}\n' + "\0" * 5000, '{"a": "\0"}\n' * 2 + "x" * 500):
        assert open_text(io.BytesIO(text.encode())).read() == text


@pytest.mark.parametrize(
    ("text", "encoding"), [("caf\u00e9 ", "cp1252"), ("\u4e2d\u6587", "gbk"), ("\u65e5", "cp932")]
)
def test_a_legacy_code_page_is_never_guessed(tmp_path, text, encoding):
    saved = f"first\n{text}".encode(encoding)
    with pytest.raises(UnicodeDecodeError):
        open_text(io.BytesIO(saved)).read()
    (tmp_path / "a").write_bytes(saved)
    with pytest.raises(UsageError, match=r"line 2.*Save it as UTF-8"):
        read_text(tmp_path / "a", what="note")


def test_files_that_cannot_be_read_whole_are_named(tmp_path):
    with pytest.raises(UsageError, match="Cannot read the note"):
        read_text(tmp_path / "a", what="note")
    (tmp_path / "a").write_bytes("text".encode("utf-16")[:-1])
    with pytest.raises(UsageError, match="damaged utf-16"):
        read_text(tmp_path / "a", what="note")
    (tmp_path / "a").write_text("text")
    with pytest.raises(UsageError, match="over 3 characters"):
        read_text(tmp_path / "a", what="note", max_characters=3)

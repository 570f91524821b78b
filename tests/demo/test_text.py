import codecs
import unicodedata

import numpy as np
import pytest

from ampgrad.demo import DemoError, text
from ampgrad.demo.data import Corpus

CLEAN = "Größe, 大小 and размер 🙂\nsecond line\n" * 40


@pytest.mark.parametrize(
    "raw",
    [
        pytest.param(CLEAN.encode(), id="utf-8"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="utf-8 with a mark"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), id="utf-16 big-endian"),
        pytest.param(CLEAN.encode("utf-32"), id="utf-32"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="Windows"),
        pytest.param(CLEAN.replace("\n", "\r").encode(), id="classic Mac"),
        pytest.param(CLEAN.encode() + b"\x1a", id="DOS end of file"),
        pytest.param(unicodedata.normalize("NFD", CLEAN).encode(), id="decomposed accents"),
    ],
)
def test_saved_forms_read_like_clean_text(tmp_path, raw):
    (tmp_path / "text").write_bytes(raw)
    assert text.read_text(tmp_path / "text") == CLEAN


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("\x1b[31mred\x1b[0m ok\n" * 100, id="colour codes"),
        pytest.param("GIF89a is a format.\n" * 100, id="a magic number"),
        pytest.param('<meta charset="iso-8859-1">café\n' * 100, id="a wrong declaration"),
        pytest.param("<{[|]}>#$%^&*~\x07" * 100, id="symbols"),
        pytest.param("a" * 250_000 + "é", id="a late accent"),
    ],
)
def test_utf8_is_never_taken_for_something_else(tmp_path, content):
    (tmp_path / "text").write_bytes(content.encode())
    assert text.read_text(tmp_path / "text") == content


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("café ", "cp1252"),
        ("Größe und Maß\n", "mac-roman"),
        ("Размер шага\n", "cp1251"),
        ("今日は朝から雨が降っていた。", "shift-jis"),
        ("今日は朝から雨が降っていた。", "utf-16-le"),
        ("plain words\n", "utf-16-le"),
        ("plain words\n", "utf-16-be"),
    ],
)
def test_an_encoding_that_would_be_a_guess_is_refused(tmp_path, content, encoding):
    (tmp_path / "text").write_bytes((content * 300).encode(encoding))
    with pytest.raises(DemoError, match=r"not text in UTF-8.* Save it as UTF-8"):
        text.read_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(codecs.BOM_UTF8 + b" \r\n" * 1000, "empty", id="blank"),
        pytest.param(b"a" * 999, "too short: 999 bytes", id="short"),
        pytest.param(b"a" * 11_000_000 + b"\xe9 b", "code page", id="a late byte of cp1252"),
        pytest.param(CLEAN.encode("utf-16")[:-1], "cut off", id="cut off"),
        pytest.param(bytes(2000), "NUL characters", id="zeros"),
        pytest.param(np.random.default_rng(0).bytes(5000), "binary", id="binary"),
    ],
)
def test_unusable_text_is_refused(tmp_path, raw, message):
    (tmp_path / "text").write_bytes(raw)
    with pytest.raises(DemoError, match=message):
        text.read_text(tmp_path / "text")


def test_the_size_limit(tmp_path):
    with (tmp_path / "text").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(DemoError, match="limit of 50 MB"):
        text.read_text(tmp_path / "text")


def test_control_codes_are_not_printed():
    assert text.make_printable("a\x1b[2J\x9b\r\u202e\né", keep="\n") == "a�[2J���\né"


def test_the_shortest_text_gives_rows_and_held_out_bytes_are_never_trained_on():
    corpus = Corpus("a" * (text.MIN_BYTES * 9 // 10) + "b" * (text.MIN_BYTES // 10), context=32)
    assert set(corpus.batch(20_000, seed=0, index=0).flat) == {ord("a")}
    assert set(corpus.held_out(256).flat) == {ord("b")}

"""Reading a user's text file, and making any text safe to print."""

import codecs
import unicodedata
from pathlib import Path

from ampgrad.demo import DemoError

MIN_BYTES = 1_000
MAX_BYTES = 50_000_000

# UTF-32 first: its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DIRECTION_OVERRIDES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def bundled_text() -> str:
    """Python's language reference, which ships with the interpreter."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise DemoError("This Python has no pydoc_data. Pass --text FILE.") from None
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, and returns the same text however it was saved."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}. Pass --text a file.") from None
    if len(raw) > MAX_BYTES:
        raise DemoError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Pass a part of it.")

    text = _decoded(raw, path).replace("\ufeff", "").removesuffix("\x1a")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise DemoError(f"{path} is empty. Pass at least {MIN_BYTES:,} bytes of text.")
    if (size := len(text.encode())) < MIN_BYTES:
        raise DemoError(f"{path} is too short: {size} bytes of text. Pass at least {MIN_BYTES:,}.")
    return text


def _decoded(raw: bytes, path: Path) -> str:
    encoding = _encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise DemoError(
            f"{path} is not valid {encoding.upper()} at byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DemoError(f"{path} holds NUL characters, so it is not text. Save it as UTF-8.")
    return text


def _encoding(raw: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each space, line end and Latin letter.
    even, odd = raw[0::2].count(0), raw[1::2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(raw) / 100):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def printable(text: str, keep: str = "") -> str:
    """Replaces whatever a terminal would obey rather than show, except the characters in `keep`."""

    def is_control(char: str) -> bool:
        return (
            unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(char) in _DIRECTION_OVERRIDES
        )

    return "".join("\ufffd" if is_control(char) and char not in keep else char for char in text)

"""Reading a user's text file, and making any text safe to print."""

import math
import unicodedata
from pathlib import Path

import charset_normalizer

from ampgrad.demo import DemoError

MIN_BYTES = 1_000
MAX_BYTES = 50_000_000

# The encodings that a file's bytes prove: UTF-16 and UTF-32 count only with a byte-order mark.
# Any other would be a guess, and a wrong guess would train on the wrong text.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_DIRECTION_OVERRIDES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def read_bundled_text() -> str:
    """Returns Python's language reference, which ships with the interpreter."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise DemoError("This Python has no pydoc_data. Pass --text FILE.") from None
    return "\n".join(topics[name] for name in sorted(topics))


def read_text(path: Path) -> str:
    """Returns a file's text, the same whatever its line ends, marks and form of accents."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}. Pass --text a file.") from None
    if len(raw) > MAX_BYTES:
        raise DemoError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Pass a part of it.")

    text = _decode(raw, path).replace("\ufeff", "").removesuffix("\x1a")
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise DemoError(f"{path} is empty. Pass at least {MIN_BYTES:,} bytes of text.")
    if (size := len(text.encode())) < MIN_BYTES:
        raise DemoError(f"{path} is too short: {size} bytes of text. Pass at least {MIN_BYTES:,}.")
    return text


def _decode(raw: bytes, path: Path) -> str:
    """Decodes a file's bytes, or raises if they are in none of the accepted encodings."""
    # Without a threshold, valid text is never refused for looking like noise, as markup does.
    match = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None:
        raise DemoError(
            f"{path} is not text in UTF-8, nor in UTF-16 or UTF-32 with a byte-order mark. It may "
            "be in a code page such as Windows-1252, cut off, or binary. Save it as UTF-8."
        )
    if "\0" in (text := str(match)):
        raise DemoError(
            f"{path} holds NUL characters, so it is not text in UTF-8. It may be binary, or UTF-16 "
            "without a byte-order mark. Save it as UTF-8."
        )
    return text


def make_printable(text: str, keep: str = "") -> str:
    """Replaces whatever a terminal would obey rather than show, except the characters in `keep`."""

    def is_control(char: str) -> bool:
        return (
            unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(char) in _DIRECTION_OVERRIDES
        )

    return "".join("\ufffd" if is_control(char) and char not in keep else char for char in text)

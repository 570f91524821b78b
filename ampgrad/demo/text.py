"""Reading a user's text file, and making any text safe to print."""

import unicodedata
from pathlib import Path

import charset_normalizer

from ampgrad.demo import DemoError

MIN_BYTES = 1_000
MAX_BYTES = 50_000_000

# Code pages cannot be told apart for sure, and a wrong guess would train on the wrong text.
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
_UNMARKED = ["utf_16_le", "utf_16_be"]  # Each space and line end in these has a zero byte.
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
    # By default the library samples too little, and takes markup and source code for noise.
    found = charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=4096,
        threshold=0.5,
        cp_isolation=_ENCODINGS + (_UNMARKED if b"\0" in raw else []),
        preemptive_behaviour=False,
    ).best()
    try:
        text = raw.decode(found.encoding if found else "utf-8")
    except UnicodeDecodeError as error:
        raise DemoError(
            f"{path} is not valid UTF-8 at byte {error.start}, and not valid UTF-16 or UTF-32 "
            "text either. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DemoError(f"{path} holds NUL characters, so it is not text. Save it as UTF-8.")
    return text


def printable(text: str, keep: str = "") -> str:
    """Replaces whatever a terminal would obey rather than show, except the characters in `keep`."""

    def is_control(char: str) -> bool:
        return (
            unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
            or unicodedata.bidirectional(char) in _DIRECTION_OVERRIDES
        )

    return "".join("\ufffd" if is_control(char) and char not in keep else char for char in text)

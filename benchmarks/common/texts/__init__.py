"""The texts that the benchmarks and the notebooks train on. Both are from CPython 3.12.1.

They are stored here, because an interpreter's own copies change with its version, and every loss
with them. "English" is the language reference: the entries of `pydoc_data.topics`. "Python" is the
files `Lib/*.py`. In each, the parts are sorted by name, joined by a line end and not otherwise
changed. Copyright (c) 2001-2023 Python Software Foundation, under LICENSE.txt in this folder.
"""

import lzma
from pathlib import Path

NAMES = "Python", "English"


def read(name: str) -> str:
    return lzma.decompress(Path(__file__).with_name(f"{name.lower()}.txt.xz").read_bytes()).decode()

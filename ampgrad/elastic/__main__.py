"""Makes the secret of an elastic run that spans several machines."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ampgrad.elastic import _secret


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m ampgrad.elastic", description=__doc__)
    parser.add_argument("file", type=Path, help="a new file, which only you will be able to read")
    path = parser.parse_args(argv).file
    try:
        if path.exists():
            sys.exit(f"error: {path} exists, and a run may need it. Pass a new file.")
        _secret.make(path)
    except OSError as error:
        sys.exit(f"error: {path} cannot be written: {error.strerror}. Pass another file.")
    print(f"Wrote {path}. Copy it to each machine, and pass its path to join as `secret`.")


if __name__ == "__main__":
    main()

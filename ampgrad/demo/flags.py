"""The demo's command-line flags."""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ampgrad.demo import DemoError
from ampgrad.demo.settings import CODECS, DTYPES, STORAGES, SYNC_METHODS
from ampgrad.demo.text import MAX_BYTES, MIN_BYTES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DemoError(f"{message}. See --help.")


def _integer_from(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) <= 10 and minimum <= int(text) < 2**31):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {minimum} to {2**31 - 1}"
            )
        return int(text)

    return parse


def _path(text: str) -> Path:
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", text):  # Path would make gs://a the folder gs:/a.
        raise argparse.ArgumentTypeError(
            f"{text} is a URL, and the demo needs a local path. Mount the storage, or copy from it"
        )
    return Path(text)


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="python -m ampgrad.demo",
        description="Train a small transformer with mixed precision, accumulation and local SGD.",
        allow_abbrev=False,
    )

    def count(flag: str, default: int, meaning: str, minimum: int = 1) -> None:
        text = f"{meaning} (default: {default})"
        parser.add_argument(
            flag, type=_integer_from(minimum), default=default, metavar="N", help=text
        )

    parser.add_argument(
        "--text",
        type=_path,
        metavar="FILE",
        help=f"UTF-8 or UTF-16 text, from {MIN_BYTES:,} bytes to {MAX_BYTES // 10**6} MB "
        "(default: Python's language reference)",
    )
    parser.add_argument(
        "--precision", choices=DTYPES, default="fp16", help="dtype of the params (default: fp16)"
    )
    parser.add_argument(
        "--autocast",
        action="store_true",
        help="keep fp32 params, and run only the matmuls in --precision",
    )
    parser.add_argument(
        "--storage", choices=STORAGES, default="float32", help="of the masters (default: float32)"
    )
    count("--window", 4, "micro-batches per step")
    parser.add_argument(
        "--sync",
        choices=SYNC_METHODS,
        default="adaptive",
        help="local SGD with an adaptive or fixed period, DiLoCo, SlowMo, the quadratic sync rule, "
        "or an all-reduce per step (default: adaptive)",
    )
    count("--period", 8, "steps between syncs; with adaptive, the longest; with qsr, the shortest")
    parser.add_argument(
        "--codec", choices=CODECS, default="none", help="compresses each exchange (default: none)"
    )
    count("--fragments", 1, "shares of the params that sync in turn")
    count("--delay", 0, "steps from sending a fragment until it is mixed in", minimum=0)
    count("--sync-moments", 0, "syncs between averages of Adam's moments; 0 is never", minimum=0)
    count("--steps", 500, "steps in all, those in a checkpoint included")
    count("--seed", 0, "seed of the weights, batches and sample", minimum=0)
    parser.add_argument(
        "--checkpoint", type=_path, metavar="DIR", help="save the run here, and resume it from here"
    )
    count("--save-every", 25, "steps between checkpoints")
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="let JAX detect a cluster, such as a TPU pod or Kubernetes; not needed under Slurm or "
        "Open MPI, or with JAX_COORDINATOR_ADDRESS",
    )
    return parser.parse_args(argv)

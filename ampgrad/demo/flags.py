"""The demo's command-line flags."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ampgrad.demo import DemoError
from ampgrad.demo.settings import CODECS, DTYPES, STATE_BITS, STORAGES, SYNC_METHODS
from ampgrad.demo.text import MAX_BYTES, MIN_BYTES

_LARGEST = 2**31 - 1
_LIMITS = {"--window": 1024, "--fragments": 64}  # Memory, or the time to compile, grows with these.
_ONLY_ELASTIC = "replicas", "min_replicas", "replica", "listen", "secret"
_ONLY_ON_A_MESH = "cluster", "eager", "sync_moments", "shard_state", "break_at"


class _Parser(argparse.ArgumentParser):
    """A parser that raises `DemoError`, and does not print and exit."""

    def error(self, message: str) -> NoReturn:
        # A mistyped flag is quoted with its value, which may be an address with a password.
        raise DemoError(f"{re.sub(r'://.*@', '://…@', message, flags=re.DOTALL)}. See --help.")


def _make_integer_parser(minimum: int, maximum: int = _LARGEST) -> Callable[[str], int]:
    """Returns an argparse type for whole numbers from `minimum` to `maximum`."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) <= 10 and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {minimum} to {maximum}"
            )
        return int(text)

    return parse


def _parse_path(text: str) -> Path:
    """Returns a local path, and refuses an empty one or a URL."""
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", text):  # Path would make gs://a the folder gs:/a.
        raise argparse.ArgumentTypeError(
            f"{text} is a URL, and the demo needs a local path. Mount the storage, or copy from it"
        )
    return Path(text)


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the flags with their defaults filled in, or raises if they do not go together."""
    parser = _Parser(
        prog="python -m ampgrad.demo",
        description="Train a small transformer with mixed precision, accumulation and local SGD.",
        allow_abbrev=False,
    )

    def add_count(flag: str, default: int, meaning: str, minimum: int = 1) -> None:
        limit = f", up to {_LIMITS[flag]}" if flag in _LIMITS else ""
        parser.add_argument(
            flag,
            type=_make_integer_parser(minimum, _LIMITS.get(flag, _LARGEST)),
            default=default,
            metavar="N",
            help=f"{meaning}{limit} (default: {default})",
        )

    parser.add_argument(
        "--text",
        type=_parse_path,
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
    parser.add_argument(
        "--state-bits",
        type=int,
        choices=STATE_BITS,
        default=32,
        help="of the moments, outer momentum and error feedback (default: 32)",
    )
    parser.add_argument(
        "--accumulator",
        choices=("fp32", "bf16"),
        default="fp32",
        help="dtype of the micro-batches' sum (default: fp32)",
    )
    parser.add_argument(
        "--shard-state",
        action="store_true",
        help="split the optimizer's state over the replicas of --sync allreduce",
    )
    add_count("--window", 4, "micro-batches per step")
    parser.add_argument(
        "--sync",
        choices=SYNC_METHODS,
        help="local SGD with a period that follows the loss, or the measured times and drift, or "
        "is fixed; DiLoCo, SlowMo, SparseLoCo, the quadratic sync rule, or an all-reduce per step "
        "(default: adaptive; with --elastic, diloco)",
    )
    add_count("--period", 8, "steps between syncs; the first of them if the period changes")
    parser.add_argument(
        "--codec", choices=CODECS, default="none", help="compresses each exchange (default: none)"
    )
    add_count("--fragments", 1, "shares of the params that sync in turn")
    add_count("--delay", 0, "steps from sending a fragment until it is mixed in", minimum=0)
    add_count(
        "--sync-moments", 0, "syncs between averages of Adam's moments; 0 is never", minimum=0
    )
    for flag, meaning in (
        ("--strided", "deal the layers out to the fragments in turn"),
        ("--eager", "take in the other replicas' changes a period late"),
        ("--weighted", "count each replica by the steps that it did not skip"),
        ("--heal", "restore a replica that is left out of a sync"),
    ):
        parser.add_argument(flag, action="store_true", help=meaning)
    add_count(
        "--reject-outliers", 0, "leave out a change over N times the median; 0 is off", minimum=0
    )
    add_count(
        "--break-at", 0, "turn the last replica to NaN before this step; 0 is never", minimum=0
    )
    parser.add_argument(
        "--steps",
        type=_make_integer_parser(1),
        metavar="N",
        help="steps in all, those in a checkpoint included (default: 500; with --elastic, 2000)",
    )
    add_count("--seed", 0, "seed of the weights, batches and sample", minimum=0)
    parser.add_argument(
        "--checkpoint",
        type=_parse_path,
        metavar="DIR",
        help="save the run here, and resume it from here",
    )
    add_count("--save-every", 25, "steps between checkpoints")
    parser.add_argument(
        "--cluster",
        action="store_true",
        help="let JAX detect a cluster, such as a TPU pod or Kubernetes; not needed under Slurm or "
        "Open MPI, or with JAX_COORDINATOR_ADDRESS",
    )
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="make each replica a process that you can kill, and watch rejoin",
    )
    parser.add_argument(
        "--replicas",
        type=int,
        choices=range(1, 11),
        default=3,
        metavar="N",
        help="that --elastic starts, up to 10 (default: 3)",
    )
    add_count("--min-replicas", 2, "the quorum of an elastic run")
    parser.add_argument(
        "--join",
        metavar="ADDRESS",
        help="be one replica of the elastic run at this folder or etcd://host:port/name",
    )
    parser.add_argument(
        "--replica",
        type=_make_integer_parser(0),
        default=os.getpid(),
        metavar="N",
        help="with --join, this one's number, which chooses its batches (default: its process id)",
    )
    parser.add_argument(
        "--listen",
        default="127.0.0.1",
        metavar="IP",
        help="with --join, this machine's address as the others reach it (default: 127.0.0.1)",
    )
    parser.add_argument(
        "--secret",
        metavar="FILE",
        help="with --join across machines, the file from `python -m ampgrad.elastic FILE`",
    )
    flags = parser.parse_args(argv)
    flags.elastic |= flags.join is not None
    flags.sync = flags.sync or ("diloco" if flags.elastic else "adaptive")
    flags.steps = flags.steps or (2000 if flags.elastic else 500)
    _require_compatible(flags, parser)
    return flags


def _require_compatible(flags: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Raises if a flag is only for elastic runs, or only for the others, and this is not one."""
    if flags.join == "":
        parser.error("argument --join: the address is empty")
    for name in _ONLY_ON_A_MESH if flags.elastic else _ONLY_ELASTIC:
        if getattr(flags, name) != parser.get_default(name):
            fix = "does not go with --elastic or --join" if flags.elastic else "needs --elastic"
            parser.error(f"--{name.replace('_', '-')} {fix}")
    if flags.elastic and flags.sync in ("adaptive", "measured", "allreduce"):
        parser.error(f"--sync {flags.sync} does not go with --elastic or --join. Pass diloco")
    if flags.elastic and not flags.join and flags.min_replicas > flags.replicas:
        parser.error(
            f"--min-replicas {flags.min_replicas} is more than --replicas {flags.replicas}"
        )

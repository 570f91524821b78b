"""Starts Python processes, for the demo, the benchmarks and the tests."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

# On one accelerator, the first process would take all the memory.
_ON_THE_CPU = {"JAX_PLATFORMS": "cpu"}
_LINE_BY_LINE = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}


class Launcher(contextlib.ExitStack):
    """Starts processes that run JAX on the CPU, and kills them when it closes.

    They share their compiled programs in the folder `cache`, so that one which starts again has
    nothing to compile. The `options` are those of `subprocess.Popen`.
    """

    def __init__(self, cache: str | None = None, **options: Any) -> None:
        super().__init__()
        self._options, self._defaults = options, {}
        if cache:
            self._defaults["JAX_COMPILATION_CACHE_DIR"] = cache
            self._defaults["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def start(
        self, arguments: Sequence[Any], prefix: Sequence[str] = (), **variables: str | None
    ) -> subprocess.Popen[str]:
        """Runs Python under the command `prefix`. A variable that is `None` is unset for it."""
        environment = self._defaults | os.environ | _ON_THE_CPU | _LINE_BY_LINE | variables
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            env={name: text for name, text in environment.items() if text is not None},
            encoding="utf-8",
            **self._options,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

"""What the notebooks share. Imports are relative: to them this is `lab`, not `notebooks.lab`."""

import sys
from pathlib import Path

# A notebook runs in its own folder, and `benchmarks` is not installed with the package.
sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks.common import gpt2, llama, optimizers, program, texts
from benchmarks.common.training import STRICT_ROUNDING
from benchmarks.common.tuning import Grid, Setting

__all__ = ["STRICT_ROUNDING", "Grid", "Setting", "gpt2", "llama", "optimizers", "program", "texts"]

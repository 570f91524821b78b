"""Local SGD among separate programs, which may die, stall, return and join."""

from ampgrad.elastic._halves import Halves
from ampgrad.elastic._join import join
from ampgrad.elastic._replica import Sent
from ampgrad.elastic._run import Run

__all__ = ["Halves", "Run", "Sent", "join"]

"""The errors of carrying one state over into another."""

from ampgrad._base import names
from ampgrad._base.trees import Leaves


class CarryError(Exception):
    """`part` cannot be carried over, and training would miss it."""

    def __init__(self, problem: str, remedy: str, part: str) -> None:
        super().__init__(f"{problem}. {remedy}, or pass discard={part!r} to start that afresh.")
        self.part = part


def require_alike(saved: Leaves, wanted: Leaves) -> None:
    """Refuses leaves whose names or shapes differ, where no setting can explain that."""
    if found := names.list_differences(saved, wanted, "opt_state"):
        raise ValueError(
            f"plain_state does not fit the wrapped optimizer: {names.summarize(found)}. Wrap the "
            "same chain, and initialise it on the same params. Replicate both states alike, or "
            "neither."
        )

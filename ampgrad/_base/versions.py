"""Reading jaxprs, which differ between the supported JAX versions."""

from collections.abc import Sequence
from typing import Any


def is_closed(body: Any) -> bool:
    """Whether a primitive's body carries its constants.

    In JAX 0.10 a body is a `ClosedJaxpr` or a `Jaxpr`; 0.12 has only one class.
    """
    return hasattr(body, "consts")


def split_body(body: Any) -> tuple[Any, Sequence[Any]]:
    """Returns the jaxpr and the constants of a primitive's body."""
    return (body.jaxpr, body.consts) if is_closed(body) else (body, ())

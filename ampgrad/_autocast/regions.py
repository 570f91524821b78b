"""Regions that stay in fp32: marked ones, and scopes chosen by name."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, TypeVar, overload

import jax
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params
from jax.extend.source_info_util import NameStack

from ampgrad._base.module_names import suggest_names

MARK = "keep_fp32"
LOSS_MARK = "not_a_layer"  # Beside `MARK`, on a matmul that autocast chose to keep.

Path = tuple[str, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

_Scope = type(source_info_util.new_name_stack().extend(MARK).stack[0])


class Region(Protocol):
    """A context manager that is also a decorator."""

    def __enter__(self) -> None: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> bool | None: ...
    def __call__(self, fn: Function, /) -> Function: ...


@overload
def keep_fp32() -> Region: ...
@overload
def keep_fp32(fn: Function, /) -> Function: ...
def keep_fp32(fn: Function | None = None, /) -> Function | Region:
    """Marks a region that `autocast` runs in fp32, in the forward and the backward pass.

    Use it as `with keep_fp32():`, `@keep_fp32()` or `@keep_fp32`. For a model that you do not want
    to edit, use the `fp32_scopes` of `autocast`. Without `autocast`, it is only a named scope.

    The region's 16-bit inputs are widened. Its matmuls ask for the highest precision, because the
    default multiplies in bf16 on a TPU and in TF32 on a GPU. Give a matmul `precision="default"`
    for the faster form.

    Args:
        fn: The function to mark, if any.

    Returns:
        The marked function. Without `fn`, a context manager that also works as a decorator.

    Examples:
        >>> import ampgrad, jax.numpy as jnp
        >>> def gram(x):
        ...     with ampgrad.keep_fp32():
        ...         return x @ x.T
        >>> print(ampgrad.autocast(gram, jnp.float16)(jnp.full((2, 2), 300.0))[0, 0])
        180000.0
    """
    if fn is None:
        return open_scope(MARK)
    if not callable(fn):
        raise TypeError(f"fn={fn!r} is not callable. Pass a function, or nothing for a `with`.")
    return open_scope(MARK)(fn)


@contextlib.contextmanager
def open_scope(name: str) -> Iterator[None]:
    """Opens a named scope, as a context manager or as a decorator."""
    with jax.named_scope(name):
        yield


def read_path(names: NameStack) -> Path:
    """Returns the named scopes in a name stack, without the transformations between them."""
    scopes = (entry.name for entry in names.stack if isinstance(entry, _Scope))
    return tuple(part for scope in scopes for part in scope.split("/"))


def is_within(path: Path, scope: str) -> bool:
    """Whether `path` passes through `scope`, which is one name or several joined by `/`.

    Linen calls a module's other methods `name.method`, and those belong to `name` too.
    """
    wanted = scope.split("/")
    return any(
        all(
            part == name or part.startswith(f"{name}.")
            for part, name in zip(path[start:], wanted, strict=False)
        )
        for start in range(len(path) - len(wanted) + 1)
    )


def require_scopes(
    argument: str, jaxpr: Any, scopes: Sequence[str], module_names: Collection[str]
) -> None:
    """Raises unless some operation of `jaxpr` lies in each of `scopes`.

    A misspelt scope would otherwise leave its region narrow without a word.
    """
    paths = set(_walk_paths(jaxpr, ())) if scopes else set()
    for scope in scopes:
        if any(is_within(path, scope) for path in paths):
            continue
        # `einsum` opens a scope that is named after its formula.
        known = {part for path in paths for part in path if "->" not in part and part != MARK}
        fix = (
            "The model has such a module, but none of its methods computed anything. Name the "
            "module that uses its params."
            if scope in module_names
            else "Name a jax.named_scope, or the name or class of a Flax module. An NNX module "
            "must be an argument of the function: call nnx.merge before it, not inside."
        )
        raise ValueError(
            f"{argument} holds {scope!r}, but no operation ran in such a scope. "
            f"{suggest_names(scope, known.union(module_names))}{fix}"
        )


def _walk_paths(jaxpr: Any, outer: Path) -> Iterator[Path]:
    """Yields the path of each equation, at any depth."""
    for eqn in jaxpr.eqns:
        path = outer + read_path(eqn.source_info.name_stack)
        yield path
        for body in jaxprs_in_params(eqn.params):
            yield from _walk_paths(body, path)

"""Opens a named scope around each Flax module that the user names."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from ampgrad._autocast.regions import Path, is_within, open_scope, read_path
from ampgrad._base.models import get_nnx
from ampgrad._base.module_names import is_named, list_class_names

# A key of JAX's caches. An inner `jit` would otherwise reuse a trace that lacks the scopes.
_traced_with = jax.make_user_context(())


@contextlib.contextmanager
def open_module_scopes(nnx_objects: Sequence[Any], scopes: Sequence[str]) -> Iterator[set[str]]:
    """Within the block, runs each Flax module that `scopes` names in a named scope.

    It yields the set of all modules' names, for error messages. That is complete after the block.
    """
    known: set[str] = set()
    with contextlib.ExitStack() as stack:
        if scopes and nnx_objects:
            stack.enter_context(_open_nnx_scopes(nnx_objects, scopes, known))
        if scopes and (linen := sys.modules.get("flax.linen")):
            stack.enter_context(_traced_with(tuple(scopes)))
            stack.enter_context(linen.intercept_methods(_make_linen_interceptor(scopes, known)))
        yield known


def _match_scopes(scopes: Sequence[str], path: Path, classes: dict[Path, type]) -> list[str]:
    """Returns those of `scopes` that name the module at `path`, or one around it."""
    levels = [
        {*path[i - 1 : i], *list_class_names(classes.get(path[:i], object))}
        for i in range(len(path) + 1)
    ]
    return [scope for scope in scopes if is_named(levels, scope)]


def _make_linen_interceptor(scopes: Sequence[str], known: set[str]) -> Callable[..., Any]:
    """Returns an interceptor that opens those of `scopes` that name a running Linen module.

    Linen opens a scope for a module's name by itself, but none for its class. The names that the
    interceptor meets are added to `known`.
    """
    # The classes around each running method. A module's `parent` ends at a lifted transformation.
    callers: list[dict[Path, type]] = [{}]

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:  # It is being constructed, or has no place in a model.
            return method(*args, **kwargs)
        known.update([*module.path, type(module).__name__])
        classes = callers[-1] | {x.path: type(x) for x in _list_lineage(module)}
        opened = read_path(source_info_util.current_name_stack())
        missing = [
            x for x in _match_scopes(scopes, module.path, classes) if not is_within(opened, x)
        ]
        callers.append(classes)
        try:
            with open_scope("/".join(missing)) if missing else contextlib.nullcontext():
                return method(*args, **kwargs)
        finally:
            callers.pop()

    return intercept


def _list_lineage(module: Any) -> list[Any]:
    """Returns a bound Linen module's parents, the outermost first, and then the module."""
    is_bound = isinstance(module, sys.modules["flax.linen"].Module) and module.scope is not None
    return [*_list_lineage(module.parent), module] if is_bound else []


@contextlib.contextmanager
def _open_nnx_scopes(
    objects: Sequence[Any], scopes: Sequence[str], known: set[str]
) -> Iterator[None]:
    """Within the block, gives each NNX module that `scopes` names a subclass that opens them."""
    nnx = get_nnx()
    chosen: dict[int, tuple[Any, type, set[str]]] = {}
    for root in objects:
        modules = _find_nnx_modules(root)
        classes = {path: type(module) for path, module in modules.items()}
        for path, module in modules.items():
            known.update([*path, type(module).__name__])
            names = _match_scopes(scopes, path, classes)
            if names and not isinstance(module, nnx.List | nnx.Dict):
                chosen.setdefault(id(module), (module, type(module), set()))[2].update(names)
    try:
        for module, cls, names in chosen.values():
            object.__setattr__(
                module, "__class__", _make_scoped_class(cls, "/".join(sorted(names)))
            )
        yield
    finally:
        for module, cls, _ in chosen.values():
            object.__setattr__(module, "__class__", cls)


def _find_nnx_modules(root: Any) -> dict[Path, Any]:
    """Maps each path under `root` to its module.

    Each module's children are read too, because `iter_graph` gives a tied module only its first
    path.
    """
    nnx, found = get_nnx(), {}
    for keys, node in nnx.iter_graph(root):
        if isinstance(node, nnx.Module):
            path = tuple(map(str, keys))
            found[path] = node
            children = vars(node).items()
            found |= {(*path, str(key)): x for key, x in children if isinstance(x, nnx.Module)}
    return found


@functools.cache  # A stable class keeps the caches of `nnx.jit` warm.
def _make_scoped_class(cls: type, scope: str) -> type:
    """Returns a subclass of `cls` whose `__call__` and own public methods run in `scope`."""
    nnx = get_nnx()

    def is_own_method(name: str) -> bool:
        is_public = name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
        member = inspect.getattr_static(cls, name)
        is_method = callable(member) and hasattr(member, "__get__")
        return is_public and is_method and not isinstance(member, staticmethod | type)

    methods = {
        name: open_scope(scope)(getattr(cls, name)) for name in filter(is_own_method, dir(cls))
    }
    options = {} if jax.tree_util.is_tree_node(cls) else {"pytree": False}
    return type(cls)(cls.__name__, (cls,), methods, **options)

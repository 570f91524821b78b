"""How a user names a part of a model: by its key, by its class, or by a path of those."""

import difflib
from collections.abc import Collection, Iterable, Sequence

_MOST_SUGGESTIONS = 20


def list_class_names(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__}


def is_named(levels: Sequence[Collection[str]], name: str) -> bool:
    """Whether a part, or one around it, has the name. `levels` has their names, root first."""
    wanted = name.split("/")
    return any(
        all(part in level for part, level in zip(wanted, levels[start:], strict=False))
        for start in range(len(levels) - len(wanted) + 1)
    )


def suggest_names(name: str, known: Iterable[str]) -> str:
    """Returns a sentence for an error with the `known` names closest to `name`, or nothing.

    For a small model, it lists every name.
    """
    others = set(known) - {name, ""}
    close = difflib.get_close_matches(name, others, n=_MOST_SUGGESTIONS, cutoff=0)
    rest = f", and there are {len(others) - len(close)} more" if len(others) > len(close) else ""
    return f"The closest names are {', '.join(map(repr, close))}{rest}. " if close else ""

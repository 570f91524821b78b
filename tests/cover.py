"""Chooses the cases of a parametrised test that `make test` runs."""

from collections import Counter, defaultdict


def spare_cases(items):
    """The cases to leave out. Each value of each setting stays, unless `quick_cases` chooses."""
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("exhaustive"):
            tests[item.parent, item.originalname].append(item)
    for cases in tests.values():
        named = list(filter(is_named, cases)) or cases
        kept = {named[index] for index in cover(list(map(choices, named)))}
        yield from (case for case in cases if case not in kept)


def is_named(item):
    mark = item.get_closest_marker("quick_cases")
    return mark and any(f"-{part}-" in f"-{item.callspec.id}-" for part in mark.args)


def choices(item):
    """The row that a case takes from each `parametrize` and from each fixture with params."""
    left, axes = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        axes.append({name: left.pop(name) for name in names})
    axes += [{name: value} for name, value in left.items()]
    # Values may be arrays, which have neither a hash nor a plain equality.
    return [tuple((name, id(value)) for name, value in axis.items()) for axis in axes]


def cover(cases):
    """The indices of a few cases that hold every choice, each about as often as its rivals."""
    seen, kept = Counter(), set()

    def gain(index):
        counts = [seen[choice] for choice in cases[index]]
        return counts.count(0), -sum(counts)

    while gain(best := max(range(len(cases)), key=gain))[0]:
        kept.add(best)
        seen.update(cases[best])
    return kept

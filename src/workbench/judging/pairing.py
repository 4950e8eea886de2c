"""Which output goes with which of the reference's."""

from typing import Any

from workbench.core import trees
from workbench.judging.focus import Focus

Leaves = dict[str, Any]
Partners = dict[str, str]  # the path of each of the reference's outputs -> ours
EVERYTHING = Focus()


def pairs(
    got: Any, want: Any, *, pair_in_order: bool = False, focus: Focus = EVERYTHING
) -> dict[str, tuple[Any, Any]] | None:
    """Pair the outputs with their references, by path. `pair_in_order` lets a file's flat outputs meet nested ones."""
    ours, theirs = _leaves(got), _leaves(want)
    found = _partners(ours, theirs, pair_in_order, focus)
    if found is None:
        return None
    return {
        path: (focus.without_padding(path, ours[partner]), focus.without_padding(path, theirs[path]))
        for path, partner in found.items()
    }


def partners(got: Any, want: Any, focus: Focus) -> Partners:
    """Pair the outputs with another model's. The result is empty if they cannot be paired."""
    return _partners(_leaves(got), _leaves(want), True, focus) or {}


def left_out(got: Any, want: Any, focus: Focus) -> tuple[list[str], list[str]]:
    """Return the paths of our outputs, and of the reference's, that have no partner although others have."""
    ours, theirs = _leaves(got), _leaves(want)
    found = partners(got, want, focus)
    if not found or focus.outputs:
        return [], []
    return (
        [path for path, leaf in ours.items() if leaf is not None and path not in found.values()],
        [path for path, leaf in theirs.items() if leaf is not None and path not in found],
    )


def _leaves(outputs: Any) -> Leaves:
    return trees.leaves(trees.from_numpy(outputs), "output")


def _partners(ours: Leaves, theirs: Leaves, in_order: bool, focus: Focus) -> Partners | None:
    chosen = focus.chosen(theirs)
    found = _all_of(focus.chosen(ours), chosen, False) or _all_of(ours, theirs, in_order)
    if found is None and focus.outputs:
        found = _all_of(ours, chosen, in_order)
    if found is None and in_order and focus.partly:
        found = _some_of(ours, theirs, focus.lone_output)
    if found is None or (focus.outputs and any(x is not None and path not in found for path, x in chosen.items())):
        return None
    return {path: partner for path, partner in found.items() if path in chosen}


def _all_of(ours: Leaves, theirs: Leaves, in_order: bool) -> Partners | None:
    if ours.keys() == theirs.keys():
        return {path: path for path in theirs}
    ours, theirs = _present(ours), _present(theirs)
    if not in_order or len(ours) != len(theirs):
        return None
    spare = iter([path for path in ours if path not in theirs])
    return {path: path if path in ours else next(spare) for path in theirs}


def _some_of(ours: Leaves, theirs: Leaves, lone_output: str) -> Partners | None:
    """Pair by name, and then with the first of the same shape. All outputs of the side with fewer need a partner."""
    ours, theirs = _present(ours), _present(theirs)
    found = {path: path for path in theirs if path in ours}
    if (named := f"output.{lone_output}") in theirs and len(ours) == 1:
        found = {named: next(iter(ours))}
    for path, leaf in theirs.items():
        free = (x for x in ours if x not in found.values() and _form(ours[x]) == _form(leaf))
        if path not in found and (partner := next(free, None)):
            found[path] = partner
    return found if found and len(found) == min(len(ours), len(theirs)) else None


def _present(leaves: Leaves) -> Leaves:
    return {path: leaf for path, leaf in leaves.items() if leaf is not None}


def _form(leaf: Any) -> tuple[Any, ...]:
    return (leaf.shape, leaf.is_floating_point()) if hasattr(leaf, "is_floating_point") else (type(leaf),)

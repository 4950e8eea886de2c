"""What the tasks share whose answer is a set of things, such as classes or entities."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set

from workbench.judging.intervals import Counts
from workbench.judging.tasks.criterion import Row


def counts(found: Iterable[Set], truths: Iterable[Set]) -> list[Counts]:
    return [Counts(len(x), len(truth), len(x & truth)) for x, truth in zip(found, truths, strict=True)]


def wrong_things(got: Set, want: Set, truth: Set) -> int:
    """Count how many more things are missing or invented than with the reference."""
    return len(got ^ truth) - len(want ^ truth)


def recall_losses(true: Sequence[str], before: Sequence[str], now: Sequence[str]) -> list[Row]:
    """Return the classes that lost, from the class of each true thing and of those that each side found."""
    items, was, found = Counter(true), Counter(before), Counter(now)
    return [
        {"name": name, "items": items[name], "reference": was[name] / items[name], "value": found[name] / items[name]}
        for name, _ in (was - found).most_common()
    ]

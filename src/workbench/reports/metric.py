"""A task's metric beside the reference's, and the words for it."""

from dataclasses import dataclass


@dataclass
class Metric:
    name: str
    value: float
    reference: float  # on the same items
    drop: float  # the loss as a share of the reference's value; positive when worse
    interval: tuple[float, float]  # of the drop: paired, 95%
    items: int
    is_share: bool = True  # it lies in 0..1, and is shown as a percentage
    max_drop: float | None = None  # set on the one that decides
    items_needed: int | None = None  # about how many would give evidence, or else put the interval beside `max_drop`
    is_distance: bool = False  # from the reference: `drop` is the value itself, and `max_drop` its limit
    has_evidence: bool = True  # False if it is within its budget, on too few items to rule out a far larger drop
    decides: bool = True  # False if the data gives the metric no power, so that the numeric test decided
    reference_on_all: float | None = None  # the reference's value on all the data, if some items were left out

    def format(self, value: float) -> str:
        return f"{value:.2%}" if self.is_share else f"{value:.2g}" if self.is_distance else f"{value:.5g}"

    def as_score(self, value: float) -> float:
        """On the scale that a drop is measured on, where higher is better."""
        return max(0.0, 1 - value) if self.name == "wer" else value

    @property
    def is_settled(self) -> bool:
        if self.max_drop is None or not self.decides:
            return True
        return not self.interval[0] <= self.max_drop < self.interval[1]

    @property
    def caveat(self) -> str:
        if not self.has_evidence:
            return f"needs about {self.items_needed:,} items" if self.items_needed else ""
        if self.is_settled:
            return ""
        return f"not settled: needs about {self.items_needed:,} items" if self.items_needed else "too close to settle"

    def __str__(self) -> str:
        if self.is_distance:
            return f"{self.name} {self.value:.2g}"
        change = "no drop" if not self.drop else f"a {'drop' if self.drop > 0 else 'gain'} of {abs(self.drop):.2%}"
        return f"{self.name} {self.format(self.value)} against {self.format(self.reference)}, {change}"

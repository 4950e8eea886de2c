"""A task's metric beside the reference's, and the words for it."""

from dataclasses import dataclass

from workbench.reports.wording import signed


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
    items_needed: int | None = None  # about how many items would settle the verdict
    is_distance: bool = False  # from the reference: `drop` is the value itself, and `max_drop` its limit
    has_evidence: bool = True  # False if it is within its budget, on too few items to rule out a far larger drop
    decides: bool = True  # False if the data gives the metric no power, so that the numeric test decided
    reference_on_all: float | None = None  # the reference's value on all the data, if some items were left out
    lower_is_better: bool = False  # it is an error; if it is a share too, its drop is that of the share that is right
    chance_if_bad: float | None = None  # of so small a drop, if the true one were twice `max_drop`

    def format(self, value: float) -> str:
        if self.is_share:
            return f"{value:.2%}"
        return f"{value:.2g}" if self.is_distance else f"{value:.5g}"

    def as_score(self, value: float) -> float:
        """Put a value on the scale that a drop is measured on, where higher is better."""
        if not self.lower_is_better:
            return value
        return max(0.0, 1 - value) if self.is_share else -value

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

    @property
    def change(self) -> float:
        """The gain as a share of the reference's score; it is negative when the result is worse."""
        return -self.drop

    @property
    def change_name(self) -> str:
        """An error moves against its change, so the name says what is meant."""
        if not self.lower_is_better:
            return "change"
        return f"change in 1 - {self.name}" if self.is_share else "gain"

    @property
    def change_interval(self) -> tuple[float, float]:
        return -self.interval[1], -self.interval[0]

    @property
    def sentence(self) -> str:
        """The value beside the reference's, as a sentence of its own."""
        name = self.name.upper() if len(self.name) <= 3 else self.name[0].upper() + self.name[1:]
        if self.is_distance:
            return f"{name}: {self.format(self.value)}."
        return f"{name}: {self.format(self.value)} (reference {self.format(self.reference)})."

    def __str__(self) -> str:
        text = f"{self.name} {self.format(self.value)}"
        if self.is_distance:
            return text
        return f"{text} (reference {self.format(self.reference)}, {self.change_name} {signed(self.change)})"

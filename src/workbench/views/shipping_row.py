"""The Explorer's steps from a verdict to production: tune, profile, and hold the results against a baseline."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from workbench.core.errors import WorkbenchError
from workbench.views import panel
from workbench.views.session import Key, Session


class ShippingRow(widgets.Accordion):
    def __init__(self, tune: Callable[[], object], profile: Callable[[], object], diff: Callable[[], object]) -> None:
        self.batch_sizes = panel.text_box("Batch sizes", hint="1, 8, 32")
        self.p99_ms = panel.text_box("p99, ms", hint="empty: no budget")
        self.baseline = panel.text_box("Baseline", hint="an earlier report, saved as .json")
        self.tune_button = panel.button("Tune", tune, tooltip="Search backends, precisions, threads and batch sizes")
        self.profile_button = panel.button("Profile", profile, tooltip="Time for each layer of the chosen engine")
        self.diff_button = panel.button("Diff", diff, tooltip="What got worse since the baseline?")
        self._texts, self._plots = [widgets.HTML() for _ in range(3)], [widgets.Output() for _ in range(2)]
        self._drawn: list[Any] = [None] * 3
        rows = [panel.row(self.batch_sizes, self.p99_ms, self.tune_button), self._texts[0], self._plots[0]]
        rows += [self.profile_button, self._texts[1], self._plots[1]]
        rows += [panel.row(self.baseline, self.diff_button), self._texts[2]]
        super().__init__([widgets.VBox(rows)], titles=["Tune, profile and diff"])

    @property
    def buttons(self) -> list[widgets.Button]:
        return [self.tune_button, self.profile_button, self.diff_button]

    @property
    def search(self) -> dict[str, Any]:
        """The arguments for `tune` that the boxes hold."""
        try:
            sizes = [int(size) for size in self.batch_sizes.value.replace(",", " ").split()]
            return {"batch_sizes": sizes or None, "p99_ms": float(x) if (x := self.p99_ms.value.strip()) else None}
        except ValueError:
            raise WorkbenchError("Batch sizes are whole numbers, such as 1, 8, 32, and the p99 is a number.") from None

    def draw(self, session: Session, key: Key) -> None:
        tuning, profile, why = session.tunings.get(key[2]), session.profiles.get(key), session.explanations.get(key)
        for text, found in zip(self._texts, (tuning, profile, session.diff(key[2])), strict=True):
            text.value = "" if found is None else found._repr_html_()
        if tuning is not self._drawn[0]:
            panel.show(self._plots[0], *([tuning.plot()] if tuning else []))
        if profile is not self._drawn[1] or why is not self._drawn[2]:
            panel.show(self._plots[1], *([profile.plot(why)] if profile else []))
        self._drawn = [tuning, profile, why]

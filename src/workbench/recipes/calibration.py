"""Activation ranges for `int8_calib`: how they are measured, saved and reused."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import files
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, Unsupported, WorkbenchError, one_line, unknown
from workbench.core.signature import Inputs
from workbench.core.tasks import DataNeeds
from workbench.inputs import held_out
from workbench.inputs.arguments import as_list, sample
from workbench.inputs.datasets import as_dataset, dataset, tables
from workbench.inputs.datasets.recording import named_batches
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan

Ranges = dict[str, list[float]]  # a place in the model -> [lowest, highest]
METHODS = ("minmax", "entropy", "percentile", "headroom")
_FORMAT, _VERSION = "inference-workbench calibration", 2
_BINS = 2048
_TAIL = 16  # values at each end of a batch, from which the headroom is estimated


@dataclass
class Calibration:
    """Ranges keyed by their place in the model, so that they serve any batch size and any backend."""

    method: str
    model: str
    fingerprint: str
    tables: dict[str, Ranges]  # one for each quantiser
    items: list[int] = field(default_factory=list)  # a digest of each item that it was made on; version 1 has none

    def __repr__(self) -> str:
        return f"<Calibration of {self.model}: {self.method}, {sum(map(len, self.tables.values()))} ranges>"

    def save(self, path: files.PathLike) -> Path:
        with files.writing(path) as draft:
            draft.write_text(json.dumps({"format": _FORMAT, "version": _VERSION} | asdict(self), indent=1), "utf-8")
        return files.existing(path)

    @classmethod
    def load(cls, path: files.PathLike) -> "Calibration":
        _, data = files.read_json(path, _FORMAT, _VERSION)
        try:
            loaded = cls(**data)
            if not all(-math.inf < low <= high < math.inf for x in loaded.tables.values() for low, high in x.values()):
                raise ValueError("a range is not a finite [lowest, highest]")
        except (TypeError, ValueError, AttributeError) as error:
            raise WorkbenchError(f"The calibration {path} is damaged: {one_line(error)}") from None
        return loaded


def method_name(given: str) -> str:
    name = str(given).lower().replace("-", "").replace("_", "")
    if name not in METHODS:
        raise unknown("calibration method", given, METHODS)
    return name


def resolve(given: Any, model: Model, original: Model | None = None) -> Calibration | list[Inputs] | None:
    """Read what a user passed as `calibration`: batches, a dataset, a Calibration or its file."""
    if given is None or isinstance(given, Calibration):
        return given
    if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() in files.TENSOR_FILES:
        given = [given]  # one batch
    if isinstance(given, str | os.PathLike) and not _holds_data(Path(given).expanduser()):
        return Calibration.load(given)
    data = dataset(given) if isinstance(given, str | os.PathLike) else as_dataset(given)
    if data is not None:
        return [batch.inputs for batch in named_batches(data, model, DataNeeds(), original)]
    batches = [sample(model, batch, "calibration").inputs for batch in as_list(given, "calibration")]
    if not batches:
        raise InputError("calibration has no batches.")
    return batches


def _holds_data(path: Path) -> bool:
    """COCO's and SQuAD's JSON are told from a saved calibration by what they start with."""
    if path.suffix.lower() == ".json" and path.is_file():
        first_keys = rb'[^"]*"(info|images|licenses|categories|annotations|data|version)"'
        return bool(re.match(first_keys, files.first_bytes(path)))
    return path.is_dir() or path.suffix.lower() in (*tables.SUFFIXES, ".txt")


def batches_for(plan: Plan) -> list[Inputs]:
    """Return the batches that the plan's weights are fitted to."""
    if isinstance(plan.calibration, Calibration):
        raise Unsupported(
            f"A saved calibration holds only ranges, and {plan.recipe.method} needs the data itself. "
            "Pass the batches, the dataset or the texts as calibration."
        )
    return plan.calibration or plan.inputs


def ranges_for(plan: Plan, table: str, measure: Callable[[Plan, str], Ranges]) -> Ranges:
    """Return the plan's saved ranges, or ones measured now on its batches."""
    if isinstance(plan.calibration, Calibration):
        return plan.calibration.tables.get(table, {})
    return measure(plan.unconverted(inputs=plan.calibration or plan.inputs, device="cpu"), method_for(plan.calibration))


def method_for(batches: list[Inputs] | None) -> str:
    return "headroom" if isinstance(batches, held_out.PartOfTheInputs) else "minmax"


def notes_on(plan: Plan) -> list[str]:
    if isinstance(plan.calibration, Calibration) and plan.calibration.fingerprint != plan.identity:
        text = f"The calibration was made on {plan.calibration.model}, whose weights or code may not be these."
        return [Note(text, Code.CALIBRATION)]
    return []


def items_of(calibration: Calibration | list[Inputs]) -> frozenset[int]:
    """Return the digests of the items that a calibration is made on, which prove nothing about its build."""
    return frozenset(calibration.items) if isinstance(calibration, Calibration) else held_out.digests_of(calibration)


def missing(place: str) -> WorkbenchError:
    message = f"The calibration has no range for {place}: it was made for another model. Calibrate again."
    return WorkbenchError(message, code=Code.NO_CALIBRATION_RANGE)


def collect(run: Callable[[Callable[[str, np.ndarray], None]], None], method: str) -> Ranges:
    """Return the ranges of the activations that `run` reports.

    Histograms take a second pass, so that memory stays flat.
    """
    ranges: Ranges = {}
    histograms: dict[str, Any] = {}

    def extend(name: str, values: np.ndarray) -> None:
        low, high = ranges.get(name, (0.0, 0.0))
        values = _ends_with_headroom(values) if method == "headroom" else values
        finite = np.isfinite(values)
        ranges[name] = [float(values.min(initial=low, where=finite)), float(values.max(initial=high, where=finite))]

    def count(name: str, values: np.ndarray) -> None:
        # Zeros are exact at any range, and after a ReLU they would swamp the histogram.
        peak = max(map(abs, ranges[name])) or 1.0
        histograms[name] = histograms.get(name, 0) + np.histogram(np.abs(values[values != 0]), _BINS, (0, peak))[0]

    run(extend)
    if method in ("entropy", "percentile"):
        run(count)
    for name, histogram in histograms.items():
        if histogram.any():
            bins = _least_divergence(histogram) if method == "entropy" else _percentile(histogram)
            limit = max(map(abs, ranges[name])) * bins / _BINS
            ranges[name] = [max(ranges[name][0], -limit), min(ranges[name][1], limit)]
    return ranges


def _ends_with_headroom(values: np.ndarray) -> np.ndarray:
    """Return the lowest and highest values that twenty times as many items would reach, if the tails are exponential.

    An end that many values share, such as a ReLU's zero, stays where it is.
    """
    values = values[np.isfinite(values)]
    if (count := min(_TAIL, values.size // 2)) < 2:
        return 2 * values
    ends, inner = np.partition(values, (0, count - 1, -count, -1))[[[0, -1], [count - 1, -count]]]
    return ends + (ends - inner) * math.log(20) / math.log(count)


def _percentile(histogram: np.ndarray, share: float = 0.99999) -> int:
    return int(np.searchsorted(histogram.cumsum(), share * histogram.sum())) + 1


def _least_divergence(histogram: np.ndarray, levels: int = 128) -> int:
    """Return how many bins to keep, so that the quantised distribution is closest (Kullback-Leibler) to the clipped
    one.
    """

    def divergence(bins: int) -> float:
        kept = histogram[:bins].astype(float)
        clipped = kept.copy()
        clipped[-1] += histogram[bins:].sum()
        level, used = np.arange(bins) * levels // bins, clipped > 0
        spread = (np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1))[level]
        p, q = clipped[used] / clipped.sum(), np.maximum(spread[used], 1e-4) / max(kept.sum(), 1)
        return float(np.sum(p * np.log(p / q)))

    # Few or repeated values make the divergence favour clipping most of them, so at most 0.1% may go.
    candidates: Iterable[int] = range(_BINS, max(levels, _percentile(histogram, 0.999)) - 1, -16)
    return min(candidates, key=divergence)

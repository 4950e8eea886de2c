"""Why does a model, on any backend, give other outputs than the original that was passed as its reference?

The whole is explained before the layers: how it was exported, then its state and its inputs, then its layers in the
order in which they run, then its outputs. Each fault is mended as it is found, so that the next one shows.
"""

from workbench.core import progress
from workbench.diagnosis.match_reference import (
    export_state,
    exporter,
    input_order,
    layers,
    postprocessing,
    preprocessing,
    state,
)
from workbench.diagnosis.match_reference.pair import Fault, Original, Pair

__all__ = ["Fault", "Original", "Pair", "find_faults"]


def find_faults(pair: Pair) -> bool:
    """Add the faults to `pair.faults`. Return True if the two sides agree once all of them are mended."""
    settled = _search(pair)
    return exporter.mend(pair, settled=settled) or settled


def _search(pair: Pair) -> bool:
    progress.task("testing how it was exported")
    if export_state.mend_dropout(pair) and not pair.verdict().reason:
        return True
    if fault := export_state.train_mode(pair):
        pair.add(fault)
        return True
    if state.mend(pair):
        return True
    if fault := export_state.frozen(pair, probe=False):
        pair.add(fault)
        return True
    if _mend_outputs(pair):
        return True
    progress.task("testing the inputs")
    for search in (preprocessing.layout, preprocessing.values, input_order.find):
        if fault := search(pair):
            pair.add(fault)
            if _mend_outputs(pair):
                return True
    progress.task("comparing the layers")
    found, settled = layers.find(pair)
    if not found and pair.theirs and pair.matcher.precision.quantised:  # a mild fault can pass for int8's rounding
        pair.matcher.same /= 3
        found, settled = layers.find(pair)
    # A frozen size looks like another operator, or stops the file outright.
    if not any(fault.cause == "different weights" for fault in found) and (
        fault := export_state.frozen(pair, probe=True)
    ):
        found, settled = [fault], True
    pair.faults += found
    return settled


def _mend_outputs(pair: Pair) -> bool:
    found = postprocessing.find(pair, pair.outputs())
    pair.faults += found or []
    return found is not None

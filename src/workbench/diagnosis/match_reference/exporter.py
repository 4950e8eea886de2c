"""A file that the ONNX exporter's optimiser has changed. It is shown by exporting the original with and without it."""

from dataclasses import replace

from workbench.backends import registry
from workbench.backends.base import EXPORT_OPTIMISER
from workbench.backends.building import build_engine
from workbench.core import progress
from workbench.core.errors import one_line
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference import layers
from workbench.diagnosis.match_reference.pair import Fault, Outputs, Pair
from workbench.recipes.plan import Plan
from workbench.workloads.tensors.calls import outputs_of

# The causes that a lost or merged operator passes for. An export takes seconds, so no other one is doubted.
_LOOK_ALIKES = ("postprocessing", "different operator", "lost precision", "overflow")


def mend(pair: Pair, *, settled: bool) -> bool:
    """Blame the optimiser in place of the faults that it explains. Return True if it explains all that is left."""
    if settled and not any(fault.cause in _LOOK_ALIKES for fault in pair.faults):
        return False
    if not (pair.model.is_converted and pair.other and pair.other.has_torch_module) or pair.other.is_scripted:
        return False
    if isinstance(ours := pair.outputs(), Failure):
        return False
    progress.task("testing the exporter's optimiser")
    optimised = _exported(pair, optimise=True)
    if isinstance(optimised, Failure) or not pair.verdict(optimised).reason:
        return False
    if any(pair.judge.one(ours[index], pair.holds.name, index, want).reason for index, want in optimised.items()):
        return False
    if pair.verdict(_exported(pair, optimise=False)).reason:
        return False
    what = f"Exported with the optimiser, {pair.their_name} gives the same wrong outputs as {pair.name}."
    fault = Fault(EXPORT_OPTIMISER.cause, f"{what} {EXPORT_OPTIMISER.remedy}: it then agrees.", tried=True)
    if located := [x for x in pair.faults if x.layers] or [x for x in layers.find(pair)[0] if x.layers]:
        fault = replace(fault, step=located[0].step, layers=located[0].layers, piece=located[0].piece)
    pair.faults = [*(x for x in pair.faults if x.before or x.tried), fault]
    return True


def _exported(pair: Pair, *, optimise: bool) -> Outputs | Failure:
    assert pair.other
    backend = registry.find("onnxruntime")
    options = {switch.name: False for switch in backend.switches} | {EXPORT_OPTIMISER.name: optimise}
    try:
        engine = build_engine(backend, Plan(pair.other, [x.inputs for x in pair.their_samples], options=options))
        return dict(enumerate(outputs_of(engine, pair.their_samples)))
    except Exception as error:
        return Failure(one_line(error))

"""Establish by experiment why a layer goes wrong, and find a remedy that works."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench import progress, trees
from workbench.backends import registry
from workbench.diagnosis.bench import Bench, Failure
from workbench.diagnosis.level import ROOT
from workbench.diagnosis.search import Finding
from workbench.errors import InputError
from workbench.loaders.python import TorchModel
from workbench.precisions import HALF, INT8
from workbench.trials import verdict
from workbench.trials.reference import run_reference
from workbench.trials.trial import Subject

CAUSES = {
    "overflow": "a value is too large for the number format",
    "underflow": "a value is too small for the number format, and becomes zero",
    "lost precision": "the number format has too few digits for this layer",
    "outlier": "a few huge activations set the int8 scale, and the rest round away",
    "calibration range": "the calibration data does not span the activations of these inputs",
    "ill-conditioned": "the model amplifies fp32 rounding, so the backend may be as right as the reference",
    "exporter optimiser": "the exporter's optimiser changes what the model computes",
    "runtime fusion": "the runtime's optimiser fuses operators wrongly",
    "wrong translation": "the operator does something else on this backend, even alone and with no optimiser",
    "frozen by tracing": "a branch or a size was fixed to what the example input had",
    "export path": "the module takes another path while it is exported, such as one without an eager-only shortcut",
    "lost state": "the model keeps state between calls, and the engine does not",
    "ties": "equal values are put in another order; both answers may be valid",
    "train mode": "the model is in train mode",
    "random layer": "the layer draws random numbers, so the model does not even agree with itself",
    "different weights": "its weights are not those of the reference",
    "different operator": "it computes something else than the reference does there",
    "cannot run": "the backend cannot build or run this layer",
    "unknown": "no experiment settled it",
}
NO_REMEDY = "No remedy that was tried makes it agree."
_ORDERS = re.compile("topk|sort|argm|max|min|median|kthvalue|mode|unique", re.IGNORECASE)
Diagnosis = tuple[str, str]  # a cause and a remedy


def diagnose(bench: Bench, finding: Finding, failing: int, *, built: bool) -> Diagnosis:
    experiments: list[Callable[[Bench, Finding, int], Diagnosis | None]]
    if bench.judge.reference.random:
        experiments = [_train_mode, _random]
    elif built:
        experiments = [
            _train_mode,
            _precision,
            _state,
            _conditioning,
            _switches,
            _tracing,
            _export_path,
            _ties,
            _translation,
        ]
    else:
        experiments = [_switches, _tracing, _refusal]
    for experiment in experiments:
        progress.task(f"testing for a cause: {experiment.__name__.strip('_').replace('_', ' ')}")
        if found := experiment(bench, finding, failing):
            return found
    return "unknown", _elsewhere(bench)


def _elsewhere(bench: Bench) -> str:
    """Another quick backend that agrees; the reference itself comes last."""
    others = [x for x in registry.BUILT_IN.values() if x.quick and x.name != bench.trial.backend.name]
    for backend in sorted(others, key=lambda x: x.is_reference(bench.model)):
        if bench.agrees(backend=backend):
            return f"Run it on {backend.name}, where it agrees at {bench.trial.precision}."
    return NO_REMEDY


def _train_mode(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    if bench.model.kind != "torch" or not bench.model.training:
        return None
    settled = TorchModel(bench.model.module().eval(), bench.model.name)
    settled.names, settled.variadic = bench.model.names, bench.model.variadic
    if bench.judge.reference.random:
        fixed = not run_reference(settled, bench.judge.samples, bench.home).random
        return ("train mode", "Call model.eval(): the model is then repeatable.") if fixed else None
    fixed = not bench.afresh(settled, bench.judge.samples).reason
    return ("train mode", "Call model.eval() before exporting: it then agrees.") if fixed else None


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "dropout" in getattr(func, "__name__", "") else func(*args, **kwargs or {})


def _random(bench: Bench, finding: Finding, failing: int) -> Diagnosis:
    with _NoDropout():
        repeatable = not run_reference(bench.model, bench.judge.samples, bench.home).random
    remedy = "Pass training=self.training to its dropout: with dropout off, the model is repeatable."
    return "random layer", remedy if repeatable else NO_REMEDY


def _precision(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    precision = bench.trial.precision
    if precision == "fp32" or not bench.agrees(precision="fp32"):
        return None
    if precision == "int8_calib" and bench.subject.calibration is not None and bench.agrees(calibration=None):
        return "calibration range", "Calibrate on data like these inputs: with ranges measured on them, it agrees."
    cause = _outlier(bench, finding) if precision in INT8 else _range(bench, finding, precision)
    remedy = _keeping(bench, finding)
    on_eager = bench.trial.backend.is_reference(bench.model)  # others may agree only by computing bf16 in fp32
    if not remedy and (cause, precision) == ("overflow", "fp16") and on_eager and bench.agrees(precision="bf16"):
        remedy = "Use bf16, at which it agrees."
    fewer = " wb.repair looks for fewer layers to keep in fp32." if _can_keep(bench) else ""
    return cause or "lost precision", remedy or f"Use fp32, at which it agrees.{fewer}"


def _can_keep(bench: Bench) -> bool:
    return bench.trial.precision in bench.trial.backend.mixed and bench.model.kind in ("torch", "onnx")


def _keeping(bench: Bench, finding: Finding) -> str | None:
    layer = finding.step.layer
    if layer != ROOT and _can_keep(bench) and bench.agrees(keep=(layer,)):
        return f"Keep {layer} in fp32, as wb.repair does: it then agrees."
    return None


def _range(bench: Bench, finding: Finding, precision: str) -> str | None:
    """Give the culprit the format's range with all of fp32's digits, and see whether the fault is still there."""
    if finding.level is None or precision not in HALF:
        return None
    level, dtype, limits = finding.level, HALF[precision], torch.finfo(HALF[precision])
    squeezes = {
        "overflow": lambda x: torch.where(x.abs() > limits.max, x * torch.inf, x),
        "underflow": lambda x: torch.where(x.abs() < limits.smallest_normal, x.to(dtype).to(x.dtype), x),
    }
    for cause, squeeze in squeezes.items():

        def squeezed(tree: Any) -> Any:
            return trees.map_tensors(lambda x: squeeze(x) if x.is_floating_point() else x, tree)  # noqa: B023

        inputs = [replace(x, inputs=squeezed(x.inputs)) for x in finding.piece.samples]
        outputs = finding.piece.keyed(run_reference(finding.piece.model, inputs, bench.home).outputs)
        if level.effect(squeezed(outputs)).reason or any(
            squeeze(x).isinf().sum() > x.isinf().sum() for x in finding.step.weights
        ):
            return cause
    return None


def _outlier(bench: Bench, finding: Finding) -> str | None:
    def clipped(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or not tensor.any():
            return tensor
        limit = 8 * float(tensor[tensor != 0].abs().median())
        return tensor.clamp(-limit, limit)

    piece = finding.piece
    tamed = [replace(x, inputs=trees.map_tensors(clipped, x.inputs)) for x in piece.samples]
    before, after = (bench.afresh(piece.model, samples).sqnr_db for samples in (piece.samples, tamed))
    return "outlier" if before is not None and after is not None and after > before + 6 else None


def _state(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    """State is lost if earlier calls change the reference's answer, and the engine is right when there are none."""
    if not failing or bench.model.stateless:
        return None
    alone = [bench.judge.samples[failing]]
    forgetful = run_reference(bench.model, alone, bench.home).outputs[0]
    if not bench.judge.one(forgetful, "fp32", failing).reason or bench.afresh(bench.model, alone).reason:
        return None
    return "lost state", _elsewhere(bench)


def _conditioning(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    """Does a change in the inputs' last bit move the reference about as far as the backend is from it?"""
    if bench.trial.precision != "fp32" or bench.judge.loose or _ORDERS.search(finding.step.operator):
        return None

    def nudged(x: torch.Tensor) -> torch.Tensor:
        return x.nextafter(2 * x) if x.is_floating_point() else x

    samples = [replace(x, inputs=trees.map_tensors(nudged, x.inputs)) for x in bench.judge.samples]
    try:
        moved = run_reference(bench.model, samples, bench.home, thorough=False).outputs[failing]
    except InputError:
        return None
    own = bench.judge.one(moved, "fp32", failing)
    if not own.reason or math.isinf(own.severity):
        return None
    if isinstance(got := bench.outputs(bench.model, bench.subject), Failure):
        return None
    alike = own.severity / 10 < bench.judge.one(got[failing], "fp32", failing).severity < own.severity * 10
    return ("ill-conditioned", _elsewhere(bench)) if alike else None


def _switches(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    for switch in bench.trial.backend.switches:
        options = bench.trial.options | {switch.name: False}
        if options != bench.trial.options and bench.agrees(options=options):
            return switch.cause, f"{switch.remedy}, or pass options={{{switch.name!r}: False}} here: it then agrees."
    return None


def _tracing(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    """Something was frozen if the failing input is right in a build of its own."""
    if len(bench.judge.samples) == 1 or bench.model.kind == "onnx":
        return None
    for index, sample in enumerate(bench.judge.samples) if failing < 0 else [(failing, bench.judge.samples[failing])]:
        outputs = bench.outputs(bench.model, Subject([sample], bench.subject.calibration))
        if isinstance(outputs, Failure) or bench.judge.one(outputs[0], bench.trial.precision, index).reason:
            return None
    elsewhere = _elsewhere(bench)
    return (
        "frozen by tracing",
        "Build one engine for each such input: built on it, it agrees." if elsewhere == NO_REMEDY else elsewhere,
    )


def _export_path(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    return ("export path", _elsewhere(bench)) if finding.in_export else None


def _refusal(bench: Bench, finding: Finding, failing: int) -> Diagnosis:
    """A layer may be refused at half precision alone: for a constant such as -1e9, or for want of a kernel."""
    if bench.trial.precision in HALF and (remedy := _keeping(bench, finding)):
        refused = bench.run(finding.piece)
        return "overflow" if isinstance(refused, Failure) and "overflow" in refused.reason else "cannot run", remedy
    return "cannot run", _elsewhere(bench)


def _ties(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    if not _ORDERS.search(finding.step.operator):
        return None

    def untied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype == torch.bool or tensor.unique().numel() == tensor.numel():
            return tensor
        rank = torch.arange(tensor.numel()).view(tensor.shape)
        if tensor.is_floating_point():
            return tensor + rank * (1e-6 * float(tensor.nan_to_num(0, 0, 0).abs().max()) or 1e-6)
        return tensor * tensor.numel() + rank.to(tensor.dtype)

    piece = finding.piece
    if bench.afresh(
        piece.model, [replace(x, inputs=trees.map_tensors(untied, x.inputs)) for x in piece.samples]
    ).reason:
        return None
    return "ties", f"Break the ties, by adding a small multiple of each position: {finding.step.operator} then agrees."


def _translation(bench: Bench, finding: Finding, failing: int) -> Diagnosis | None:
    if not finding.single:
        return None
    piece, options = finding.piece, {switch.name: False for switch in bench.trial.backend.switches}
    outputs = bench.outputs(piece.model, Subject(piece.samples), options=options, precision="fp32")
    if isinstance(outputs, Failure) or not verdict.judge(piece.keyed(outputs), piece.want, "fp32").reason:
        return None
    return "wrong translation", _elsewhere(bench)

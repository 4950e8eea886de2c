"""Establish by experiment why a layer goes wrong, and find a remedy that works."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from workbench.backends import registry
from workbench.core import progress, trees
from workbench.core.codes import Code
from workbench.core.errors import InputError
from workbench.core.recipe import ROOT, Recipe
from workbench.diagnosis import source_search
from workbench.diagnosis.experiments import Experiments, Failure
from workbench.diagnosis.search import Finding
from workbench.judging import numeric
from workbench.loaders.python import TorchModel
from workbench.workloads.tensors.reference import run_reference
from workbench.workloads.tensors.workload import TensorWorkload

NO_REMEDY = "No remedy that was tried makes it agree."
_ORDERS = re.compile("topk|sort|argm|max|min|median|kthvalue|mode|unique", re.IGNORECASE)
Diagnosis = tuple[str, str | None]  # a cause, and a remedy if one worked


def diagnose(experiments: Experiments, finding: Finding, *, built: bool) -> Diagnosis:
    tests: list[Callable[[Experiments, Finding], Diagnosis | None]]
    if experiments.judge.reference.random:
        tests = [_train_mode, _random]
    elif built:
        tests = [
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
        tests = [_switches, _tracing, _refusal]
    for experiment in tests:
        progress.task(f"testing for a cause: {experiment.__name__.strip('_').replace('_', ' ')}")
        if found := experiment(experiments, finding):
            return found
    return "unknown", _other_backend(experiments)


def _other_backend(experiments: Experiments) -> str | None:
    """Recommend another quick backend that agrees. The reference's own is tried last."""
    others = [x for x in registry.BUILT_IN.values() if x.quick and x.name != experiments.trial.backend.name]
    for backend in sorted(others, key=lambda x: x.is_reference(experiments.model)):
        if experiments.really_agrees(backend=backend):
            return f"Run it on {backend.name}, where it agrees at {experiments.trial.asked}."
    return None


def _train_mode(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    if not experiments.model.is_python or not experiments.model.training:
        return None
    settled = TorchModel(experiments.model.module().eval(), experiments.model.name)
    settled.names, settled.variadic = experiments.model.names, experiments.model.variadic
    if experiments.judge.reference.random:
        fixed = not run_reference(settled, experiments.judge.samples, experiments.reference_device).random
        return ("train mode", "Call model.eval(): the model is then repeatable.") if fixed else None
    fixed = not experiments.judge_against_own_reference(settled, experiments.judge.samples).reason
    return ("train mode", "Call model.eval() before exporting: it then agrees.") if fixed else None


class NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if "dropout" in getattr(func, "__name__", "") else func(*args, **kwargs or {})


def _random(experiments: Experiments, finding: Finding) -> Diagnosis:
    with NoDropout():
        reference = run_reference(experiments.model, experiments.judge.samples, experiments.reference_device)
    remedy = "Pass training=self.training to its dropout: with dropout off, the model is repeatable."
    return "random layer", None if reference.random else remedy


def _precision(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    target = experiments.trial.target
    if not target.reduced or not experiments.agrees(recipe=Recipe("fp32")):
        return None
    if target.calibrated and experiments.workload.calibration is not None and experiments.agrees(calibration=None):
        return "calibration range", "Calibrate on data like these inputs: with ranges measured on them, it agrees."
    cause = _outlier(experiments, finding) if target.quantised else _range(experiments, finding)
    remedy = _remedy_by_keeping(experiments, finding)
    overflows = cause == "overflow" and target.dtype == torch.float16 and not experiments.trial.unchanged
    if not remedy and overflows and experiments.really_agrees(recipe=Recipe("bf16")):
        remedy = "Use bf16, at which it agrees."
    fewer = f" wb.repair looks for fewer layers to keep {target.kept_as}." if _can_keep(experiments) else ""
    return cause or "lost precision", remedy or f"Use fp32, at which it agrees.{fewer}"


def _can_keep(experiments: Experiments) -> bool:
    return experiments.trial.asked in experiments.trial.backend.mixed and experiments.model.can_keep_layers


def _remedy_by_keeping(experiments: Experiments, finding: Finding) -> str | None:
    layer = finding.step.layer
    own_forward = layer == ROOT and experiments.model.is_python and experiments.trial.target.half
    own_forward = own_forward and len(list(experiments.model.module().children())) > 0  # or nothing would be left
    if (layer != ROOT or own_forward) and _can_keep(experiments) and experiments.agrees_keeping(layer):
        kept = "the operators in the model's own forward" if layer == ROOT else layer
        return f"Keep {kept} {experiments.trial.target.kept_as}: it then agrees. wb.repair builds such a model."
    return None


def better_to_keep(experiments: Experiments, finding: Finding) -> str | None:
    """Return another suspect that mends the model when it alone stays in fp32, if the culprit does not."""
    culprit = finding.step.layer
    rows = [row for row in finding.layers if (row.effect or 0) > 0.3 and ": " not in row.layer]
    rivals = [row for row in rows if not f"{culprit}.".startswith(f"{row.layer}.")]
    if not rivals or not _can_keep(experiments) or _remedy_by_keeping(experiments, finding):
        return None
    rivals.sort(key=lambda row: -(row.effect or 0))
    return next((row.layer for row in rivals[:2] if experiments.agrees_keeping(row.layer)), None)


def range_limits(dtype: torch.dtype) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    """Return, by cause, a function that applies one end of the type's range to a tensor and keeps its other digits."""
    limits = torch.finfo(dtype)
    return {
        "overflow": lambda x: torch.where(x.abs() > limits.max, x * torch.inf, x),
        "underflow": lambda x: torch.where(x.abs() < limits.smallest_normal, x.to(dtype).to(x.dtype), x),
    }


def _range(experiments: Experiments, finding: Finding) -> str | None:
    """Give the culprit the format's range with all of fp32's digits, and see whether the fault is still there."""
    if finding.level is None or not experiments.trial.target.half:
        return None
    for cause, squeeze in range_limits(experiments.trial.target.dtype).items():

        def squeezed(tree: Any) -> Any:
            return trees.map_tensors(lambda x: squeeze(x) if x.is_floating_point() else x, tree)  # noqa: B023

        inputs = [replace(x, inputs=squeezed(x.inputs)) for x in finding.piece.samples]
        outputs = finding.piece.keyed(run_reference(finding.piece.model, inputs, experiments.reference_device).outputs)
        weights_overflow = any(squeeze(x).isinf().sum() > x.isinf().sum() for x in finding.step.weights)
        if finding.level.effect(squeezed(outputs)).reason or weights_overflow:
            return cause
    return None


def _outlier(experiments: Experiments, finding: Finding) -> str | None:
    def clipped(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or not tensor.any():
            return tensor
        limit = 8 * float(tensor[tensor != 0].abs().median())
        return tensor.clamp(-limit, limit)

    piece = finding.piece
    tamed = [replace(x, inputs=trees.map_tensors(clipped, x.inputs)) for x in piece.samples]
    before, after = (
        experiments.judge_against_own_reference(piece.model, samples).sqnr_db for samples in (piece.samples, tamed)
    )
    return "outlier" if before is not None and after is not None and after > before + 6 else None


def _state(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    """State is lost if earlier calls change the reference's answer, and the engine is right when there are none."""
    if not (failing := experiments.failing) or experiments.model.stateless:
        return None
    alone = [experiments.judge.samples[failing]]
    forgetful = run_reference(experiments.model, alone, experiments.reference_device).outputs[0]
    remembers = experiments.judge.one(forgetful, "fp32", failing).reason
    if not remembers or experiments.judge_against_own_reference(experiments.model, alone).reason:
        return None
    return "lost state", _other_backend(experiments)


def _conditioning(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    """Test whether a change in the inputs' last bit moves the reference about as far as the backend is from it."""
    if experiments.trial.target.reduced or experiments.judge.external or _ORDERS.search(finding.step.operator):
        return None

    def nudged(x: torch.Tensor) -> torch.Tensor:
        return x.nextafter(2 * x) if x.is_floating_point() else x

    samples = [replace(x, inputs=trees.map_tensors(nudged, x.inputs)) for x in experiments.judge.samples]
    failing = experiments.failing
    try:
        moved = run_reference(experiments.model, samples, experiments.reference_device, thorough=False).outputs[failing]
    except InputError:
        return None
    own = experiments.judge.one(moved, "fp32", failing)
    if not own.reason or math.isinf(own.severity):
        return None
    if isinstance(got := experiments.outputs(experiments.model, experiments.workload), Failure):
        return None
    alike = own.severity / 10 < experiments.judge.one(got[failing], "fp32", failing).severity < own.severity * 10
    return ("ill-conditioned", _other_backend(experiments)) if alike else None


def _switches(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    for switch in experiments.trial.backend.switches:
        options = experiments.trial.options | {switch.name: False}
        if options != experiments.trial.options and experiments.agrees(options=options):
            return switch.cause, f"{switch.remedy}, or pass options={{{switch.name!r}: False}} here: it then agrees."
    return None


def _tracing(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    """Something was frozen if the failing input is right in a build of its own."""
    if len(experiments.judge.samples) == 1 or experiments.model.has_editable_graph:
        return None
    samples, failing = experiments.judge.samples, experiments.failing
    for index in range(len(samples)) if failing < 0 else [failing]:
        alone = TensorWorkload([samples[index]], calibration=experiments.workload.calibration)
        outputs = experiments.outputs(experiments.model, alone)
        if isinstance(outputs, Failure) or experiments.judge.one(outputs[0], experiments.trial.precision, index).reason:
            return None
    if line := source_search.frozen_line(experiments.model, samples[0], samples[failing]):
        finding.step.source = line
    remedy = _other_backend(experiments) or "Build one engine for each such input: built on it, it agrees."
    return "frozen by tracing", remedy


def _export_path(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    return ("export path", _other_backend(experiments)) if finding.in_export else None


def _refusal(experiments: Experiments, finding: Finding) -> Diagnosis:
    """A layer may be refused at half precision alone: for a constant such as -1e9, or for want of a kernel."""
    if experiments.trial.target.half and (remedy := _remedy_by_keeping(experiments, finding)):
        refused = experiments.run(finding.piece)
        return "overflow" if isinstance(refused, Failure) and refused.code == Code.OVERFLOW else "cannot run", remedy
    return "cannot run", _other_backend(experiments)


def _ties(experiments: Experiments, finding: Finding) -> Diagnosis | None:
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
    samples = [replace(x, inputs=trees.map_tensors(untied, x.inputs)) for x in piece.samples]
    if experiments.judge_against_own_reference(piece.model, samples).reason:
        return None
    return "ties", f"Break the ties, by adding a small multiple of each position: {finding.step.operator} then agrees."


def _translation(experiments: Experiments, finding: Finding) -> Diagnosis | None:
    if not finding.single:
        return None
    piece, options = finding.piece, {switch.name: False for switch in experiments.trial.backend.switches}
    outputs = experiments.outputs(piece.model, TensorWorkload(piece.samples), options=options, recipe=Recipe("fp32"))
    if isinstance(outputs, Failure) or not numeric.judge(piece.keyed(outputs), piece.want, "fp32").reason:
        return None
    return "wrong translation", _other_backend(experiments)

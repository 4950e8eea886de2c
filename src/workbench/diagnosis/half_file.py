"""The cause of a fault that lies in the half types of an ONNX file, whose nodes cannot be asked for in fp32."""

from dataclasses import replace

import torch

from workbench.backends.onnx_conversion import onnx_rounding
from workbench.diagnosis.causes import range_limits
from workbench.diagnosis.experiments import Experiments
from workbench.diagnosis.search import Finding
from workbench.loaders.onnx_file import OnnxModel


def types_are_at_fault(experiments: Experiments) -> bool:
    """Return whether the model is a half-precision file that agrees once every node computes in fp32."""
    model, trial = experiments.model, experiments.trial
    if not (isinstance(model, OnnxModel) and model.holds_halves and trial.target.half):
        return False
    wide = replace(experiments, model=onnx_rounding.in_fp32(model), trial=replace(trial, unchanged=True))
    wide.workload = replace(wide.workload, identity="")
    wide.data = wide.data and wide.data.with_changes(identity="")
    return wide.agrees()


def diagnose(experiments: Experiments, finding: Finding) -> tuple[str, str]:
    """Return the cause and a remedy."""
    precision = experiments.model.holds
    remedy = f"With every node in fp32, it agrees. wb.repair at {precision} looks for fewer nodes to keep in fp32."
    return _cause(finding, experiments.trial.target.dtype), remedy


def _cause(finding: Finding, dtype: torch.dtype) -> str:
    """Hold the true outputs of the culprit to the range of the type, and see whether that alone does the harm."""
    if finding.level is None:
        return "lost precision"
    floats = {key: x for key, x in finding.piece.want[0].items() if x.is_floating_point()}
    for cause, squeeze in range_limits(dtype).items():
        if finding.level.effect([{key: squeeze(x) for key, x in floats.items()}]).reason:
            return cause
    return "lost precision"

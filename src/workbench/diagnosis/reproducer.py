"""The smallest failing piece as files to attach to a bug report."""

import contextlib
from typing import Any

import torch

from workbench.backends.building import build_engine
from workbench.backends.torch_conversion import export
from workbench.core import cache, files, progress, trees
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.precisions import FP32
from workbench.diagnosis.experiments import Experiments, Failure
from workbench.diagnosis.search import Finding
from workbench.diagnosis.steps import Piece, size_of
from workbench.judging import numeric
from workbench.workloads.tensors.workload import TensorWorkload

_SCRIPT = '''"""Runs one piece of a model, and exits with 1 if its outputs are not the reference's."""

import os
import sys
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).parent
FILE, TOLERANCE = str(HERE / {file!r}), {tolerance!r}
SETTINGS = {settings!r}

{load}

run = load(FILE, SETTINGS)
wrong = False
for inputs, expected in zip(torch.load(HERE / "inputs.pt"), torch.load(HERE / "expected.pt")):
    outputs = run([(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in inputs])
    for got, want in zip(outputs, expected):
        got, allowed = torch.as_tensor(got).double(), TOLERANCE * want.is_floating_point()
        allowed *= max(want.double().nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        try:
            torch.testing.assert_close(got, want.double(), rtol=0, atol=allowed, equal_nan=True)
        except AssertionError as difference:
            wrong = True
            print(difference)
print("The outputs differ from the reference's." if wrong else "The outputs agree.")
sys.exit(wrong)
'''


def _visibly_wrong(experiments: Experiments, finding: Finding) -> tuple[Piece, float]:
    """Return the smallest piece whose own outputs show the fault, and a tolerance that they exceed.

    An error may only grow large further on: a lost `+ 1e-8` does not show before the logarithm.
    """
    for piece in (finding.piece, *reversed(finding.around)):
        outputs = experiments.outputs(piece.model, TensorWorkload(piece.samples, calibration=_calibration(experiments)))
        error = 0.0
        if not isinstance(outputs, Failure):
            error = size_of(numeric.judge(outputs, piece.want, "fp32", pair_in_order=True))
        if error > (FP32.tolerance or 0):
            break
    usual = experiments.trial.target.tolerance or 5e-2
    return piece, min(usual, float(f"{error / 2:.1g}")) if error else usual


def _calibration(experiments: Experiments) -> Any:
    return experiments.calibration if experiments.model.has_editable_graph else None


def files_or_reason(experiments: Experiments, finding: Finding) -> dict[str, bytes] | str:
    """Return the reproducer's files, or say why there are none. The finding stands without them."""
    progress.task("writing the reproducer")
    try:
        return files_for(experiments, finding)
    except Exception as error:
        return one_line(error)


def files_for(experiments: Experiments, finding: Finding) -> dict[str, bytes]:
    trial, (piece, tolerance) = experiments.trial, _visibly_wrong(experiments, finding)
    if trial.backend.file_format is None:
        raise WorkbenchError(f"the backend {trial.backend.name} has no file format to save its engines in")
    if piece.model.is_scripted:  # saved as it is, it would take nested inputs
        raise WorkbenchError("the fault was not narrowed down, so the model's own file is the reproducer")
    name = f"piece{trial.backend.suffix(piece.model)}"
    plan = TensorWorkload(piece.samples, calibration=_calibration(experiments)).plan(piece.model, trial)
    engine = build_engine(trial.backend, plan)
    inputs = [
        [x.detach().cpu().contiguous() for x in trees.tensors(engine.prepared_inputs(sample.inputs)).values()]
        for sample in piece.samples
    ]
    with cache.Scratch() as folder:
        engine.save(folder / name)
        expected = [[x.clone() for x in trees.tensors(want).values()] for want in piece.want]
        for file_name, tensors in (("inputs.pt", inputs), ("expected.pt", expected)):
            with files.for_torch(folder / file_name) as file:
                torch.save(tensors, file)
        serving = engine.serving()
        script = _SCRIPT.format(file=name, tolerance=tolerance, settings=serving.settings, load=serving.source())
        (folder / "reproduce.py").write_text(script, encoding="utf-8")
        with contextlib.suppress(WorkbenchError):  # what the converter was given, for its maintainers
            export.save(export.program(plan.unconverted(device="cpu"))[0], folder / "source.pt2")
        return {path.name: path.read_bytes() for path in folder.iterdir()}

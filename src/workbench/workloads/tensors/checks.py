"""The test vectors of a forward pass: inputs, the reference's outputs and answers, and how far each may be off."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.backends.engines.engine import Engine
from workbench.core import trees
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import Precision
from workbench.core.signature import Spec
from workbench.core.strings import Strings
from workbench.inputs.arguments import Sample
from workbench.judging.focus import Focus
from workbench.judging.numeric import Limits, as_numbers
from workbench.judging.pairing import partners
from workbench.loaders import load
from workbench.reports.result import Result
from workbench.workloads.base import Checks
from workbench.workloads.tensors.check_limits import allowances, answers
from workbench.workloads.trial import Trial

_MOST_CALLS = 8
_CHECK = """def answers(scores, threshold):
    # The class with the highest score at each place, or for a single score, whether it is over the threshold.
    scores = scores.reshape(-1, 1) if scores.ndim < 2 else np.moveaxis(scores, 1 if scores.ndim > 3 else -1, -1)
    scores = scores.reshape(-1, scores.shape[-1])
    return scores[:, 0] > threshold if scores.shape[1] == 1 else scores.argmax(1)


def faults(tests):
    run = load(str(HERE / SETTINGS["engine"]), SETTINGS["runtime"])
    for call in range(SETTINGS["calls"]):
        inputs = [tests[f"call{call}_input{index}"] for index in range(len(SETTINGS["inputs"]))]
        for target, source in SETTINGS.get("feedback", []) if call else []:  # the last call's output is an input
            inputs[target] = np.array(outputs[source], inputs[target].dtype)
        outputs = run(inputs)
        for index, name in enumerate(SETTINGS["outputs"]):
            if f"call{call}_expected{index}" not in tests:
                continue
            got = np.asarray(outputs[index])
            want, allowed = tests[f"call{call}_expected{index}"], tests[f"call{call}_allowed{index}"]
            if got.shape != want.shape:
                yield f"call {call}: {name} has the shape {got.shape}, and not {want.shape}"
                continue
            if want.dtype.kind == "U":
                if (wrong := got.astype(str) != want).any():
                    yield f"call {call}: {wrong.sum()} of the {wrong.size} strings of {name} have changed"
                continue
            with np.errstate(invalid="ignore"):
                right = (got == want) | (got != got) & (want != want) | (np.abs(got.astype(float) - want) < allowed)
            if not (right := right | np.isinf(allowed)).all():
                yield f"call {call}: {np.sum(~right)} of the {right.size} values of {name} are further off than allowed"
            if f"call{call}_answers{index}" in tests:
                verified = tests[f"call{call}_answers{index}"]  # negative where the best two classes tie
                changed = (answers(got, tests[f"call{call}_threshold{index}"]) != verified)[verified >= 0]
                if changed.sum() > tests[f"call{call}_may_change{index}"]:
                    yield f"call {call}: {changed.sum()} of the {changed.size} answers in {name} have changed"
"""


def save(
    engine: Engine,
    samples: list[Sample],
    limits: Limits,
    chosen: Focus,
    trial: Trial,
    result: Result,
    path: Path,
    most_calls: int = _MOST_CALLS,
) -> Checks:
    if engine.plan.model.fixes_draws:
        raise WorkbenchError(
            "The bundle was not written, since the file draws random numbers, and check.py could not repeat its "
            "outputs. Save the engine by itself."
        )
    contents, calls = _save_engine(engine, samples[:most_calls], path)
    tests, names = dict[str, Any](), list[str]()
    for number, (inputs, got, want) in enumerate(zip(calls, result.all_outputs, result.references, strict=False)):
        tests |= {f"call{number}_input{index}": _array(x) for index, x in enumerate(inputs)}
        ours, theirs = (trees.leaves(trees.from_numpy(side), "output") for side in (got, want))
        names = contents.settings.get("outputs") or [name for name, x in ours.items() if as_numbers(x) is not None]
        focus = chosen.on(samples[number].inputs)
        for name, partner in partners(got, want, focus).items():
            if partner in names:
                vectors = _vectors(name, ours[partner], theirs[name], limits, trial.target, focus)
                tests |= {f"call{number}_{kind}{names.index(partner)}": x for kind, x in vectors.items()}
    if not any("expected" in name for name in tests):
        raise WorkbenchError("The bundle was not written, since the engine has no output that check.py could test.")
    np.savez_compressed(path.with_name("tests.npz"), **tests)
    contents.settings |= {"engine": path.name, "outputs": names, "calls": len(calls)}
    return contents


class _Slot:
    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"x[{self.index}]"


def _save_engine(engine: Engine, samples: list[Sample], path: Path) -> tuple[Checks, list[list[torch.Tensor]]]:
    """Also returns each call's tensors, in the file's order and types."""
    contents = Checks(engine.serving(), {}, _CHECK)
    engine.write(path)
    saved = engine.file_format.read(path) if engine.file_format else load(path)
    calls = [trees.to_host(engine.prepared_inputs(sample.inputs)) for sample in samples]
    signature = getattr(engine, "signature", None) or (saved.signature if saved.flat else None)
    flat = [signature.flatten(inputs) if signature else trees.tensors(inputs) for inputs in calls]
    flat = [{name: x for name, x in tensors.items() if x is not None} for tensors in flat]
    if signature and any(tensors.keys() != flat[0].keys() for tensors in flat):
        raise WorkbenchError("The bundle was not written, since its calls do not all give the same optional inputs.")
    specs = signature.specs if signature else {name: Spec.of(x) for name, x in flat[0].items()}
    specs = {name: specs.get(name) or Spec.of(x) for name, x in flat[0].items()}
    contents.settings["inputs"] = [{"name": name, "type": str(spec)} for name, spec in specs.items()]
    if signature:
        outputs = trees.leaves(signature.outputs, "output")
        contents.settings["outputs"] = [name for name, leaf in outputs.items() if isinstance(leaf, Spec)]
    if saved.takes_nested_arguments:
        slots = trees.with_tensors(calls[0], [_Slot(index) for index in range(len(specs))])  # type: ignore[misc]
        contents.arguments = engine.plan.model.call(lambda *args, **named: f"*{args!r}, **{named!r}", slots)
    return contents, [list(tensors.values()) for tensors in flat]


def _array(tensor: torch.Tensor | Strings) -> np.ndarray:
    if isinstance(tensor, Strings):
        return tensor.numpy().astype(str)  # An array of objects could only be saved as a pickle.
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()


def _vectors(name: str, got: Any, want: Any, limits: Limits, target: Precision, focus: Focus) -> dict[str, Any]:
    """What check.py needs of one output. Another shape or integer that a metric forgave is the verified one."""
    if isinstance(got, Strings):
        return {"expected": _array(got), "allowed": 0}
    ours, theirs = as_numbers(got), as_numbers(want)
    assert ours is not None and theirs is not None
    if ours.shape != theirs.shape or not ours.is_floating_point():
        theirs = ours
    theirs = theirs.where((ours.isfinite() & theirs.isfinite()), ours)
    allowed, vectors = torch.full(theirs.shape, (limits.atol or 0) + 0.5), {}
    judged = focus.without_padding(name, torch.ones(theirs.shape, dtype=torch.bool))
    if ours.is_floating_point() and ours.numel():
        allowed, vectors = allowances(ours, theirs, judged, limits, target), answers(ours, theirs, judged, target)
    return vectors | {"expected": theirs.numpy(), "allowed": allowed.float().where(judged, math.inf).numpy()}

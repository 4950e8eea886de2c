"""Run the reference, and learn whether it can be trusted: is it random, has it state, how noisy is it?"""

import contextlib
import copy
import pickle
import random
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.backends import registry
from workbench.backends.building import build_engine
from workbench.backends.engines.engine import Engine
from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, Unavailable, Unsupported, one_line
from workbench.core.precisions import precision_of
from workbench.core.recipe import Recipe
from workbench.core.strings import Strings
from workbench.core.torch_compat import writes_to
from workbench.inputs.arguments import Sample, described
from workbench.judging import masks, numeric
from workbench.judging.focus import Focus
from workbench.judging.pairing import pairs
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.workloads.tensors.calls import seed

_LARGEST_IN_FP64 = 200e6  # bytes of weights; the copy is twice that
UNCHECKED_STATE = Note(
    "The model keeps state, which an engine may lose. Pass more_inputs to check a later call.", Code.KEEPS_STATE
)


@dataclass
class Reference:
    name: str
    outputs: list[Any] = field(default_factory=list)  # for each input that it accepted
    noise: list[dict[str, float]] = field(default_factory=list)  # likewise, by output; empty if unknown
    unusable: str = ""  # why it cannot be judged against
    blank: str = ""  # why agreeing with it proves nothing, although differing from it does
    random: bool = False
    stateful: bool = False
    rejected: dict[str, str] = field(default_factory=dict)  # the label of an edge case -> the error
    notes: list[str] = field(default_factory=list)  # on what a verdict will not cover

    @classmethod
    def that_failed(cls, reason: str) -> "Reference":
        return cls("none", unusable=Note(f"the reference could not run: {reason}", Code.NO_REFERENCE))

    def with_outputs(self, expected: list[Any]) -> "Reference":
        """Put the user's own outputs in place of these, and keep what running the model showed about it."""
        unusable, noise = self.unusable if self.random else "", [] if self.rejected else self.noise
        return replace(self, name="the expected outputs", outputs=expected, noise=noise, unusable=unusable, rejected={})

    def weigh_evidence(self, focus: Focus = Focus()) -> None:  # noqa: B008
        """Set `unusable` or `blank` if the outputs hold nothing that a wrong backend would get wrong."""
        if self.unusable:
            return
        calls = [focus.chosen(trees.leaves(outputs, "output")) for outputs in self.outputs]
        numbers = [x for call in calls for leaf in call.values() if (x := numeric.as_numbers(leaf)) is not None]
        floats = [x for x in numbers if x.is_floating_point()]
        empty = any(not x.numel() for x in numbers)
        if floats:  # beside these, integers may be only a count, a size or padding
            numbers = floats + [x for x in numbers if not (empty or x.is_floating_point()) and x.min() != x.max()]
        advice = "so any backend would agree with it. Pass real inputs, on which the model finds something"
        if not numbers:
            self._weigh_strings([leaf for call in calls for leaf in call.values() if isinstance(leaf, Strings)])
        elif any(x.numel() for x in numbers) and all(x.isnan().all() for x in numbers):
            useless = "every output of the reference is NaN, which says nothing about a backend. Pass real inputs"
            self.unusable = Note(useless, Code.NO_EVIDENCE)
        elif not any(map(_holds_a_value, numbers)):
            state = "empty or all zero" if empty else "all zero"
            self.blank = Note(f"the reference is {state}, {advice}", Code.NO_EVIDENCE)
        elif silent := _silent_outputs(calls):
            partly = f"The reference's {silent} is empty or all zero, so little was checked there."
            self.notes.append(Note(partly, Code.NO_EVIDENCE))

    def _weigh_strings(self, outputs: list[Strings]) -> None:
        if not any(text for strings in outputs for text in strings.numpy().flat):
            self.unusable = Note("the reference has no tensors or numbers to compare", Code.NO_EVIDENCE)


def _silent_outputs(calls: list[dict[str, Any]]) -> str:
    heard: dict[str, bool] = {}
    for path, leaf in (item for call in calls for item in call.items()):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            heard[path] = heard.get(path) or _holds_a_value(numeric.as_numbers(leaf))
    return one_line(", ".join(path for path, any_value in heard.items() if not any_value), 120)


def _holds_a_value(numbers: Any) -> bool:
    """Say whether any value is finite and not zero. The first few settle it for nearly every output."""
    return any(part.nan_to_num(0, 0, 0).any() for part in numbers.flatten().split(1 << 16))


def reference_name(model: Model, device: str, precision: str) -> str:
    name = registry.reference_for(model, device)[3]
    return f"{name.removesuffix(' fp32')} {precision}" if precision_of(precision).reduced else name


def reference_engine(
    model: Model, samples: list[Sample], device: str, precision: str = "fp32", identity: str = ""
) -> Engine:
    backend, device, options, _ = registry.reference_for(model, device)
    inputs = [sample.inputs for sample in samples]
    plan = Plan(model, inputs, Recipe.preset(precision), device, options=options, identity=identity)
    return build_engine(backend, plan).repeatable()


def run_reference(
    model: Model,
    samples: list[Sample],
    device: str,
    identity: str = "",
    *,
    thorough: bool = True,
    precision: str = "fp32",
) -> Reference:
    reference = Reference(reference_name(model, device, precision))
    if model.device:
        advice = f"{model.description} has no reference: pass reference= or expected="
        return Reference("none", unusable=Note(advice, Code.NO_REFERENCE))

    def fresh(precision: str = precision) -> Engine:
        return reference_engine(model, samples, device, precision, identity)

    def run(engine: Engine, seed_: int, chosen: list[Sample]) -> list[Any]:
        seed(seed_)
        return [trees.to_host(engine(**engine.prepared_inputs(sample.inputs))) for sample in chosen]

    progress.step("running the model")
    engine = fresh()
    seed(0)
    untouched = _random_state()
    first_calls(engine, model, samples, reference)
    draws = _random_state() != untouched
    if reference.rejected:  # a call that failed halfway may have changed the model's state
        again = run_reference(
            model, [x for x in samples if x.label not in reference.rejected], device, identity, precision=precision
        )
        again.rejected |= reference.rejected
        return again
    if not thorough:
        return reference

    def differs(outputs: list[Any]) -> bool:
        return any(numeric.judge(a, b, precision).reason for a, b in zip(outputs, reference.outputs, strict=False))

    progress.step("checking that the model is repeatable")
    reference.stateful = not model.stateless and _has_moved(engine, samples[0], reference.outputs[0])
    # A model that draws random numbers may only rarely show it, so it gets more chances to.
    for other_seed in range(1, 33 if draws else 2):
        if not model.stateless and (reference.stateful or draws or not model.is_large):
            del engine
            engine = fresh()
        elif (reseeded := model.reseeded()) is not model:
            engine = reference_engine(reseeded, samples, device)
        if differs(run(engine, other_seed, samples)):
            reference.random = True
            reference.unusable = Note(_why_random(model), Code.RANDOM_REFERENCE)
            return reference
    del engine
    if reference.stateful and len(samples) == 1:
        reference.notes += [UNCHECKED_STATE]
    if model.size() < _LARGEST_IN_FP64:
        progress.step("measuring the model's rounding noise in fp64")
        with contextlib.suppress(Exception):  # many models have no fp64; their noise stays unknown
            reference.noise = list(map(_noise, run(fresh("fp64"), 0, samples), reference.outputs))
    return reference


def _why_random(model: Model) -> str:
    """Name the nodes that draw, where the format shows them, and say what to do next."""
    problem = "the model is random: two fresh copies of it give different outputs"
    if not model.random_nodes:
        return f"{problem}. wb.explain names the layer. Call eval(), or pass its random numbers in as an input"
    nodes = one_line(", ".join(model.random_nodes), 200)
    if model.can_fix_draws:
        step = "Check it with no reference= or expected=, and every backend gets the same draws"
    else:
        step = "Export it again, in eval mode and with those random numbers as inputs"
    return f"{problem}, and it draws at {nodes}. {step}"


def keeps_state(model: Model, samples: list[Sample], device: str, identity: str) -> bool:
    engine = reference_engine(model, samples, device, identity=identity)
    seed(0)
    return _has_moved(engine, samples[0], trees.to_host(engine(**engine.prepared_inputs(samples[0].inputs))))


def _has_moved(engine: Engine, sample: Sample, first: Any) -> bool:
    """On the CPU any change counts, since a slow drift would add up during the timing."""
    seed(0)
    again = trees.to_host(engine(**engine.prepared_inputs(sample.inputs)))
    limits = numeric.Limits(tolerance=0.0 if engine.device == "cpu" else None)
    return bool(numeric.judge(again, first, "fp32", limits).reason)


def first_calls(engine: Engine, model: Model, samples: list[Sample], reference: Reference) -> None:
    written: set[str] = set()
    for sample in samples:
        try:
            given = engine.prepared_inputs(sample.inputs)
            versions = {path: (tensor, writes_to(tensor)) for path, tensor in trees.tensors(given).items()}
            reference.outputs.append(trees.to_host(engine(**given)))
            written |= {path for path, (tensor, version) in versions.items() if writes_to(tensor) != version}
        except (Unsupported, Unavailable, MemoryError):
            raise
        except Exception as error:
            if not sample.optional or sample is samples[0]:
                shapes = ", ".join(f"{path}: {spec}" for path, spec in described(sample.inputs).items())
                message = f"{model.name} itself rejects {sample.label} ({shapes}){_expects(model)}"
                if place := model.place_of_failure(sample.inputs):
                    message = f"{model.name} fails on {sample.label} ({shapes}) at {place}"
                raise InputError(f"{message}: {one_line(error)}") from error
            reference.rejected[sample.label] = one_line(error, 160)
    for opaque in filter(_is_opaque, trees.leaves(reference.outputs).values()):
        raise InputError(
            f"{model.name} returns a {type(opaque).__name__}, which cannot be compared. "
            "Return tensors and numbers, in tuples, lists, dicts or dataclasses."
        )
    if names := ", ".join(sorted(written)):
        warning = f"The model writes into its input {names}. That is not compared, and an engine may not."
        reference.notes.append(Note(warning, Code.WRITES_TO_INPUT))


def _is_opaque(leaf: Any) -> bool:
    """Say whether a value does not even equal its own copy."""
    try:
        return numeric.as_numbers(leaf) is None and bool(numeric.judge(copy.deepcopy(leaf), leaf, "fp32").reason)
    except Exception:
        return True


def _random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state().tolist() if torch.cuda.is_initialized() else None
    return torch.get_rng_state().numpy().tobytes(), on_gpu, pickle.dumps(np.random.get_state()), random.getstate()


def _noise(precise: Any, outputs: Any) -> dict[str, float]:
    noise = {}
    for path, pair in (pairs(precise, outputs) or {}).items():
        a, b = map(numeric.as_numbers, pair)
        if a is not None and b is not None and a.shape == b.shape and b.numel() and b.is_floating_point():
            error, masked = (a - b).abs().nan_to_num(0, 0, 0), masks.find(b)
            noise[path] = float((error if masked is None else error[~masked]).max())
    return noise


def _expects(model: Model) -> str:
    hints = ", ".join(f"{name}: {spec}" for name, spec in model.hints.items() if spec)
    return f", and expects {hints}" if hints else ""

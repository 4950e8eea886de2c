"""One side remembers earlier calls, and the other does not. It is shown by making each call alone, on a fresh copy."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from workbench.backends import registry
from workbench.backends.building import build_engine
from workbench.backends.graph import Step
from workbench.core import trees
from workbench.core.fingerprint import known_fingerprint
from workbench.core.recipe import ROOT
from workbench.diagnosis.experiments import Failure
from workbench.diagnosis.match_reference.pair import Fault, Outputs, Pair
from workbench.inputs.arguments import Sample
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.reference import reference_engine


def mend(pair: Pair) -> bool:
    """Add the fault, if there is one. Return True if the two sides agree without it."""
    if not pair.experiments.trial.stateful or len(pair.judge.samples) < 2:
        return False
    if isinstance(together := pair.outputs(), Failure):
        return False
    alone = together if pair.model.stateless else _each_alone(pair.model, pair.judge.samples)
    if alone is None:
        return False
    if any(pair.judge.one(got, pair.holds.name, index, alone[index]).reason for index, got in together.items()):
        return _add_kept(pair, alone)
    return _add_lost(pair)


def _each_alone(model: Model, samples: list[Sample]) -> Outputs | None:
    with contextlib.suppress(Exception):  # a later call may need the state that an earlier one leaves
        return {index: outputs_of(reference_engine(model, samples, "cpu"), [x])[0] for index, x in enumerate(samples)}
    return None


def _add_kept(pair: Pair, alone: Outputs) -> bool:
    if pair.verdict(alone).reason:
        return False
    what = f"{pair.name} carries state from one call to the next, and {pair.their_name} does not."
    remedy = "Reset its state, or load it anew, before each call: a fresh copy agrees on every one."
    pair.add(Fault("kept state", f"{what} {remedy}", step=_holder(pair.model, pair.sample), tried=True))
    return True


def _add_lost(pair: Pair) -> bool:
    """Add lost state as a fault, and let the search go on against a reference that has no memory either."""
    if not pair.other or pair.other.stateless or not (forgetful := _each_alone(pair.other, pair.their_samples)):
        return False
    if not any(pair.judge.one(got, pair.limits, index).reason for index, got in forgetful.items()):
        return False
    what = f"Earlier calls change the answer of {pair.their_name}, but not that of {pair.name}."
    remedy = f"Make the state an input and an output of forward, and export again.{_traced_original(pair)}"
    pair.add(Fault("lost state", f"{what} {remedy}", step=_holder(pair.other, pair.their_samples[0]), tried=True))
    pair.judge = replace(pair.judge, reference=replace(pair.judge.reference, outputs=list(forgetful.values())))
    if (left := pair.verdict()).reason:
        pair.failing = left.index
    return not left.reason


def _traced_original(pair: Pair) -> str:
    """Return a further remedy, if it works: TorchScript keeps a buffer that is written in place."""
    assert pair.other
    with contextlib.suppress(Exception):  # the original may not be traceable
        plan = Plan(pair.other, [sample.inputs for sample in pair.their_samples])
        outputs = outputs_of(build_engine(registry.find("torchscript"), plan), pair.their_samples)
        if not pair.verdict(dict(enumerate(outputs)), at="fp32").reason:
            return f" Or run {pair.their_name} on torchscript, where it agrees."
    return ""


def _holder(model: Model, sample: Sample) -> Step:
    """Return the first module whose own buffers or attributes a call changes."""
    if model.is_python:
        with contextlib.suppress(Exception), torch.no_grad():
            whole = model.module().cpu().float()
            before = {path: _own_state(module) for path, module in whole.named_modules()}
            model.call(whole, trees.to_host(sample.inputs))
            for path, module in whole.named_modules():
                if _own_state(module) != before.get(path):
                    return Step(path or ROOT, type(module).__name__, [])
    return Step(ROOT, "", [])


def _own_state(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in ("_modules", "_parameters")}
    return {name: known_fingerprint(value) for name, value in own.items()}

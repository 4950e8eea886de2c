"""The reference's continuations of the prompts, made in a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from workbench.backends import registry
from workbench.backends.engines.engine import Engine
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.core import progress
from workbench.core.arithmetic import arithmetic
from workbench.core.codes import Code, Note
from workbench.core.disk_list import DiskList
from workbench.core.recipe import Recipe
from workbench.inputs.prompting import Prompts
from workbench.judging.cache_check import EARLY_STEPS
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel
from workbench.recipes.plan import Plan
from workbench.workloads.prompts import library_check
from workbench.workloads.prompts.steps import Expected, batches_of, search_of
from workbench.workloads.tensors.calls import seed
from workbench.workloads.trial import Trial

_MOST_GENERATED = 8  # prompts of the first batch, each of which the model's own `generate` continues alone


@dataclass
class Continuations:
    expected: DiskList = field(default_factory=DiskList)  # an `Expected` for each prompt
    tokens: list[list[int]] = field(default_factory=list)  # the same tokens, without their large logits
    unusable: str = ""  # why the reference cannot be judged against
    library_note: Note | None = None  # the model's own `generate` differs from the reference, or cannot run


def run_reference(
    model: Model, build: Callable[[Model, Trial], Engine], prompts: Prompts, device: str, precision: str
) -> Continuations:
    backend, device, options, _ = registry.reference_for(model, device)
    engine = build(model, Trial(backend, Recipe.preset(precision), device, options))
    seed(0)
    found = _continue_prompts(engine, prompts)
    if found.unusable or not isinstance(model, TorchModel):  # A saved engine has no `generate` but ours.
        return found
    plan = replace(engine.plan, decoding=False)
    del engine  # Two copies of the model may not fit.
    return replace(found, library_note=_against_the_library(plan, prompts, found.expected))


def _continue_prompts(engine: Engine, prompts: Prompts) -> Continuations:
    found = Continuations()

    def logits_alone(number: int, tokens: list[int]) -> torch.Tensor:
        logits = search_of(engine, prompts, [number]).uncached(torch.tensor([tokens]))[0]
        return logits.to("cpu", torch.float32, copy=True)

    for batch in batches_of(prompts):
        search = search_of(engine, prompts, batch)
        rows = search.generate()
        least_steps = 1 + EARLY_STEPS if batch.start == 0 else 0
        least_steps = min(least_steps, search.generation.most_steps(search.width) or least_steps)
        for number, tokens, beyond in zip(batch, rows, search.beyond(rows, least_steps), strict=True):
            logits = logits_alone(number, tokens)
            if logits.isnan().any() or (logits.amax(-1) == logits.amin(-1)).all():
                reason = f"the reference's logits for prompt {number} are NaN or all equal"
                return replace(found, unusable=Note(reason, Code.NO_EVIDENCE))
            if not number and not torch.allclose(logits_alone(number, tokens), logits, 1e-4, 1e-5):
                reason = "the model is random: two passes give different logits"
                return replace(found, unusable=Note(reason, Code.RANDOM_REFERENCE))
            found.expected.append(Expected(tokens, logits, beyond))
            found.tokens.append(tokens)
    return found


def _against_the_library(plan: Plan, prompts: Prompts, expected: DiskList) -> Note | None:
    progress.step("checking the reference against the model's own generate")
    module = prepare(plan)
    with arithmetic(plan.device, plan.precision, plan.threads):
        for number in range(min(len(prompts), prompts.batch_size, _MOST_GENERATED)):
            want = expected[number]
            if note := library_check.difference(module, prompts, number, want.tokens, want.logits, plan.target):
                return note
    return None

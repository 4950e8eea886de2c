"""The prompts of a trial, with the reference's continuations of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from workbench.backends import registry
from workbench.backends.building import build_generator, decoding_plan
from workbench.convert.plan import Plan
from workbench.convert.torch_module import prepare
from workbench.core import progress
from workbench.core.arithmetic import arithmetic
from workbench.core.codes import Code, Note
from workbench.core.spool import Spool
from workbench.engines.generator import Generator
from workbench.engines.greedy import Search
from workbench.engines.token_choice import TokenChoice
from workbench.inputs.prompting import Prompts
from workbench.judging.cache_check import EARLY_STEPS
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel
from workbench.trials.decoding import library_check
from workbench.trials.reference import seed
from workbench.trials.workload import Trial

_MOST_GENERATED = 8  # prompts of the first batch, each of which the model's own `generate` continues alone


class Expected(NamedTuple):
    """The reference on one prompt."""

    tokens: list[int]
    logits: torch.Tensor  # for each token, from an uncached pass over this prompt alone
    beyond: list[int]  # more tokens to feed, where the text ends too soon to try the cache


@dataclass
class DecodingWorkload:
    prompts: Prompts
    identity: str  # the model's fingerprint
    expected: Spool = field(default_factory=Spool)
    unusable: str = ""  # why the reference cannot be judged against
    library_note: Note | None = None  # the model's own `generate` differs from the reference, or cannot run

    def build(self, model: Model, trial: Trial) -> Generator:
        layers = {"keep": trial.keep, "fp32_output_layers": trial.fp32_output_layers}
        plan = decoding_plan(
            model, trial.asked, trial.device, options={**trial.options}, identity=self.identity, **layers
        )
        return build_generator(trial.backend, plan, self.prompts.reader, self.prompts.batch_size)

    def search(self, engine: Generator, numbers: range | list[int]) -> Search:
        return engine._search([self.prompts.encoded[number] for number in numbers], self.prompts.new_tokens)

    def batches(self) -> Iterator[range]:
        total, size = len(self.prompts), self.prompts.batch_size
        for start in range(0, total, size):
            progress.step(f"decoding prompt {start + 1:,} of {total:,}")
            yield range(start, min(total, start + size))

    def timed_call(self, engine: Generator) -> Callable[[], object]:
        return self.search(engine, next(self.batches())).step_for_timing()

    def choices(self, number: int, tokens: list[int], logits: torch.Tensor) -> list[int]:
        """Return the token that each step's logits lead to, after the earlier ones of `tokens`."""
        reader, written = self.prompts.reader, torch.tensor([tokens])
        steps = len(reader.rules.lead_in) + self.prompts.new_tokens
        choice = TokenChoice(reader.rules, reader.tokenizer, [self.prompts.encoded[number]], steps, "cpu")
        return [int(choice.choose(row[None], written[:, :step])) for step, row in enumerate(logits)]


def run_reference(model: Model, workload: DecodingWorkload, device: str, precision: str) -> tuple[Spool, Any, Any]:
    """Return the workload's `expected`, `unusable` and `library_note`."""
    backend, device, options, _ = registry.reference_for(model, device)
    engine = workload.build(model, Trial(backend, precision, device, options))
    seed(0)
    expected, unusable = _continue_prompts(engine, workload)
    if unusable or not isinstance(model, TorchModel):  # a saved engine has no `generate` but ours
        return expected, unusable, None
    plan = replace(engine._plan, decoding=False)
    del engine  # two copies of the model may not fit
    return expected, "", _against_the_library(plan, workload.prompts, expected)


def _continue_prompts(engine: Generator, workload: DecodingWorkload) -> tuple[Spool, str]:
    expected = Spool()
    for batch in workload.batches():
        search = workload.search(engine, batch)
        rows = search.generate()
        least_steps = 1 + EARLY_STEPS if batch.start == 0 else 0
        least_steps = min(least_steps, search.rules.most_steps(search.width) or least_steps)
        for number, tokens, beyond in zip(batch, rows, search.beyond(rows, least_steps), strict=True):
            alone = workload.search(engine, [number])
            logits = alone.uncached(torch.tensor([tokens]))[0].to("cpu", torch.float32, copy=True)
            if logits.isnan().any() or (logits.amax(-1) == logits.amin(-1)).all():
                return expected, Note(
                    f"the reference's logits for prompt {number} are NaN or all equal", Code.NO_EVIDENCE
                )
            if not number and not torch.allclose(
                alone.uncached(torch.tensor([tokens]))[0].float().cpu(), logits, 1e-4, 1e-5
            ):
                return expected, Note("the model is random: two passes give different logits", Code.RANDOM_REFERENCE)
            expected.append(Expected(tokens, logits, beyond))
    return expected, ""


def _against_the_library(plan: Plan, prompts: Prompts, expected: Spool) -> Note | None:
    progress.step("checking the reference against the model's own generate")
    module = prepare(plan)
    with arithmetic(plan.device, plan.precision, plan.threads):
        for number in range(min(len(prompts), prompts.batch_size, _MOST_GENERATED)):
            want = expected[number]
            if note := library_check.difference(module, prompts, number, want.tokens, want.logits, plan.target):
                return note
    return None

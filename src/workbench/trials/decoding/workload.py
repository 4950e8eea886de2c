"""The prompts of a trial, with the reference's continuations of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.backends import registry
from workbench.backends.building import build_generator, decoding_plan
from workbench.core import progress
from workbench.core.codes import Code, Note
from workbench.core.spool import Spool
from workbench.engines.generator import Generator
from workbench.engines.greedy import Search, choose
from workbench.inputs.prompting import Prompts
from workbench.loaders.model import Model
from workbench.trials.reference import seed
from workbench.trials.workload import Trial


class Expected(NamedTuple):
    """The reference on one prompt."""

    tokens: list[int]
    logits: torch.Tensor  # for each token, from an uncached pass over this prompt alone


@dataclass
class DecodingWorkload:
    prompts: Prompts
    identity: str  # the model's fingerprint
    expected: Spool = field(default_factory=Spool)
    unusable: str = ""  # why the reference cannot be judged against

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
        return self.search(engine, next(self.batches())).endless()

    def choices(self, logits: torch.Tensor) -> list[int]:
        return [int(choose(row, step, self.prompts.reader.rules)) for step, row in enumerate(logits)]


def run_reference(model: Model, workload: DecodingWorkload, device: str, precision: str) -> tuple[Spool, Any]:
    """What to expect of each prompt, and why that is of no use if it is not."""
    backend, device, options, _ = registry.reference_for(model, device)
    engine, expected = workload.build(model, Trial(backend, precision, device, options)), Spool()
    seed(0)
    for batch in workload.batches():
        for number, tokens in zip(batch, workload.search(engine, batch).generate(), strict=True):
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
            expected.append(Expected(tokens, logits))
    return expected, ""

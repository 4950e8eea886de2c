"""What a worker does for one backend at one precision: follow the reference's tokens, write its own, and be timed."""

import statistics
import time
from dataclasses import dataclass, field, replace

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.core.errors import InputError
from workbench.engines.engine import Engine
from workbench.engines.generator import Generator
from workbench.engines.greedy import Search
from workbench.judging.cache_check import CacheErrors, entry_errors
from workbench.judging.divergence import Divergence, logit_error
from workbench.loaders.model import Model
from workbench.trials.decoding.workload import DecodingWorkload, Expected
from workbench.trials.reference import seed
from workbench.trials.trial import Meter, Run, with_simulation
from workbench.trials.workload import Trial


@dataclass
class Decoded:
    """The lists have an entry for each prompt."""

    divergences: list[Divergence] = field(default_factory=list)
    cache_errors: list[CacheErrors] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # when it is left to itself
    first_token_ms: float | None = None


def run_trial(model: Model, workload: DecodingWorkload, trial: Trial) -> Run:
    """The run's one output is a `Decoded`."""
    meter, found = Meter(trial), Decoded()
    engine = workload.build(model, trial)
    seed(0)
    workload.timed_call(engine)()  # which compiles the step
    meter.built()
    for batch in workload.batches() if not workload.unusable else ():
        _check_batch(engine, workload, batch, found)
    meter.time(engine, lambda: workload.timed_call(engine))
    if trial.timing:
        found.first_token_ms = _first_token_ms(workload.search(engine, next(workload.batches())))
    run = replace(meter.finish(engine), outputs=[found])

    def check(twin: Engine, _: Trial) -> Run:
        assert isinstance(twin, Generator)
        rounded = Decoded(first_token_ms=found.first_token_ms)
        for batch in workload.batches() if not workload.unusable else ():
            _check_batch(twin, workload, batch, rounded)
        return replace(run, outputs=[rounded])

    return with_simulation(run, engine, trial, check)


def _check_batch(engine: Generator, workload: DecodingWorkload, batch: range, found: Decoded) -> None:
    expected: list[Expected] = [workload.expected[number] for number in batch]
    search = workload.search(engine, batch)
    tokens = pad_sequence([torch.tensor(x.tokens + x.beyond) for x in expected], batch_first=True)

    def on_host(logits: torch.Tensor) -> torch.Tensor:
        return logits.to("cpu", torch.float32, copy=True)

    def entries() -> list[torch.Tensor]:
        return [x[:, :, search.width : search.width + tokens.shape[1] - 1].clone() for x in search.decoder.cache]

    stepped, written = torch.stack(list(map(on_host, search.follow(tokens))), 1), entries()
    if stepped.shape[-1] != expected[0].logits.shape[-1]:
        raise InputError(f"it has {stepped.shape[-1]:,} tokens, and the reference has {expected[0].logits.shape[-1]:,}")
    at_once, rewritten = on_host(search.in_one_pass(tokens)), entries()
    chosen = [
        workload.choices(number, want.tokens, logits[: len(want.tokens)])
        for number, want, logits in zip(batch, expected, stepped, strict=True)
    ]
    parts = any(ours != want.tokens for ours, want in zip(chosen, expected, strict=True))
    found.tokens += search.generate() if parts else chosen
    widest = max(len(workload.prompts.encoded[number]) for number in batch)
    for row, (number, want) in enumerate(zip(batch, expected, strict=True)):
        judged, fed = len(want.tokens), len(want.tokens) + len(want.beyond)
        ours, once = stepped[row, :fed], at_once[row, :fed]
        alone = on_host(workload.search(engine, [number]).uncached(tokens[row : row + 1, :fed]))[0]
        wanted = workload.choices(number, want.tokens, want.logits)
        found.divergences.append(Divergence.of(ours[:judged], want.logits, want.tokens, chosen[row], wanted))
        cached = entry_errors(*([x[row, :, : fed - 1] for x in side] for side in (written, rewritten)))
        errors = logit_error(ours, once), logit_error(once, alone), logit_error(alone[:judged], want.logits)
        found.cache_errors.append(CacheErrors(cached, *errors, len(workload.prompts.encoded[number]) < widest))


def _first_token_ms(search: Search) -> float:
    """With the encoder, if there is one."""
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < 15 and sum(samples) < 300):
        start = time.perf_counter()
        search.prefill().argmax(-1).tolist()
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples)

"""Call an engine on samples, in the same way in every worker."""

import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.backends.engines.engine import Engine
from workbench.core import progress, trees
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.signature import Inputs
from workbench.inputs.arguments import Sample
from workbench.workers.worker import Outcome


def seed(value: int) -> None:
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)
    np.random.seed(value)
    random.seed(value)


def outputs_of(
    engine: Engine,
    samples: list[Sample],
    seed_: int = 0,
    copies: list[list[str]] | None = None,
    feed: Callable[[Inputs, Any], Inputs] | None = None,
) -> list[Any]:
    """Run the inputs in order, each on a fresh copy.

    `copies` gets the inputs that each call had to copy. `feed` puts the last call's outputs into the next one's inputs.
    """
    seed(seed_)
    outputs: list[Any] = []
    for index, sample in enumerate(samples):
        progress.step(f"running {sample.label}", index)
        if feed and outputs:
            sample = replace(sample, inputs=feed(sample.inputs, outputs[-1]))
        outputs.append(call(engine, sample))
        if copies is not None:
            given = trees.tensors(sample.inputs)
            cast = [path for path, x in given.items() if engine.input_type(path, x) != x.dtype]
            copies.append([path for path in given if path in (*cast, *engine.copied)])
    return outputs


def call(engine: Engine, sample: Sample) -> Any:
    """Return the outputs on the CPU. An error names the sample."""
    try:
        outputs = trees.to_host(engine(**engine.prepared_inputs(sample.inputs)))
        if (twin := engine.repeatable()) is not engine:
            outputs = trees.to_host(twin(**twin.prepared_inputs(sample.inputs)))
    except Unsupported:
        raise
    except InputError as error:
        raise Unsupported(f"one build cannot take {sample.label}. {error}") from error
    except Exception as error:
        outcome = Outcome.of(error)
        kind = Unsupported if outcome.failure is Unsupported else WorkbenchError
        raise kind(f"on {sample.label}: {outcome.reason}", code=outcome.code) from error
    if strided := [path for path in engine.copied if path not in engine.always_copied]:
        engine.notes.append(Note(f"It had to copy {', '.join(strided)} into contiguous memory.", Code.COPIED_INPUT))
    return outputs

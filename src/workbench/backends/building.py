"""Make an engine of a plan, load a saved one, and calibrate."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.decoding_step import example_call
from workbench.backends.decoding.generator import Generator
from workbench.backends.decoding.past_decoder import PastDecoder, step_plan
from workbench.backends.engines.callable import CallableEngine
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.probe import probe
from workbench.backends.onnx_conversion import onnx_int8
from workbench.backends.torch_conversion import torch_int8
from workbench.core import files, progress
from workbench.core.arithmetic import plain_torch, with_threads
from workbench.core.devices import device_name, thread_count
from workbench.core.errors import InputError, Unsupported, WorkbenchError, one_line
from workbench.core.recipe import Recipe
from workbench.inputs import held_out
from workbench.inputs.prompting.reader import PromptReader
from workbench.loaders import load
from workbench.loaders.language import saved_settings
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel
from workbench.recipes.calibration import Calibration, method_name, resolve
from workbench.recipes.plan import Plan


def load_engine(
    path: files.PathLike, *, device: str | torch.device | None = None, threads: int | None = None
) -> Engine:
    """Run a saved engine, or any ONNX, TorchScript, exported, AOTInductor or OpenVINO file, as it is."""
    model = load(path)
    backend, device = registry.native(model), device_for(model, device)
    saved = saved_settings(model)
    decoding = bool(saved or model.holds_tokenizer)
    plan = Plan(model, [], device=device, identity="not cached", decoding=decoding, threads=thread_count(threads))
    if decoding:
        reader, batch_size = PromptReader.of(model, chat=saved.get("chat", False)), saved.get("batch_size", 1)
        return build_here(plan, functools.partial(build_generator, backend, plan, reader, batch_size))
    return build_here(plan, functools.partial(build_engine, backend, plan))


def calibrate(model: Any, batches: Any, *, method: str = "minmax") -> Calibration:
    """Measure activation ranges for `int8_calib`, with "minmax", "entropy", "percentile" or "headroom"."""
    model, method = load(model), method_name(method)
    named = resolve(batches, model)
    if not isinstance(named, list):
        raise InputError("calibrate needs a dataset, or a list of batches, each like the model's inputs.")
    plan, tables = Plan(model, named), {}
    with _preserving_user_state(plan):
        if model.is_python:
            tables[torch_int8.TABLE] = torch_int8.measure(plan, method)
        try:
            tables[onnx_int8.TABLE] = onnx_int8.measure(plan, method)
        except Unsupported:
            if not tables:
                raise
    return Calibration(method, model.name, plan.identity, tables, sorted(held_out.digests_of(named)))


def device_for(model: Model, given: str | torch.device | None) -> str:
    device = device_name(given or model.device)
    if model.device and model.device != device.partition(":")[0]:
        raise WorkbenchError(f"{model.name} was compiled for {model.device}, and cannot run on {device}.")
    return device


def decoding_plan(model: Model, recipe: Recipe, device: str, **settings: Any) -> Plan:
    inputs = [example_call(model.source)] if isinstance(model, TorchModel) else []
    return Plan(model, inputs, recipe, device, decoding=True, **settings)


def _plan_for(backend: Backend, plan: Plan) -> Plan:
    """Return the plan with the precision and the options that this backend will really use."""
    registry.require(backend, plan.model, plan.precision, plan.device, plan.decoding)
    plan = replace(plan, options={x: on for x, on in plan.options.items() if x in backend.option_names and not on})
    if (
        plan.recipe.layers and plan.target.half and plan.model.has_editable_graph
    ):  # A half file's nodes can still be widened.
        return plan
    built_at = registry.conversion(backend, plan.model, plan.precision)
    return plan if built_at == plan.precision else plan.at(built_at)


def build_generator(backend: Backend, plan: Plan, reader: PromptReader, batch_size: int) -> Generator:
    if plan.model.past and not plan.model.is_python:  # Such a file is one step, which any backend can build and call.
        decoder: Decoder = PastDecoder(build_engine(backend, step_plan(plan)), plan.model.past)
    else:
        decoder = backend.decoder(replace(_plan_for(backend, plan), reader=reader))
    engine = Generator(decoder, reader, batch_size)
    engine.backend = backend.name
    return engine


def build_engine(backend: Backend, plan: Plan) -> Engine:
    """Build with no care for this process's state; workers call this."""
    plan = _plan_for(backend, plan)
    declared = plan.target.converts or plan.precision in backend.precisions
    built = backend.build(plan if declared else plan.at(registry.as_declared(backend, plan.precision)))
    engine = built if isinstance(built, Engine) else CallableEngine(plan, built, backend.name)
    engine.backend = backend.name
    if isinstance(engine, FlatEngine) and engine.signature.generic_classes and plan.model.is_python:
        engine.signature.adopt_classes(probe(plan.unconverted()).outputs)
    return engine


def build_here(plan: Plan, make: Callable[[], Engine]) -> Engine:
    with _preserving_user_state(plan) as log, with_threads(plan.threads):
        engine = make()
    engine.log = log.getvalue()
    return engine


@contextlib.contextmanager
def _preserving_user_state(plan: Plan) -> Iterator[Any]:
    """Keep the runtimes' chatter out of the notebook, and the user's random state as it is."""
    devices = [] if plan.device == "cpu" else [plan.device]
    with progress.bar(), progress.captured() as log, torch.random.fork_rng(devices), plain_torch(plan.device):
        states = random.getstate(), np.random.get_state()
        try:
            yield log
        except WorkbenchError:
            raise
        except Exception as error:
            raise WorkbenchError(f"{plan.model.name} could not be built: {one_line(error)}") from error
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

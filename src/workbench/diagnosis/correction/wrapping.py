"""A model with steps before and after it. An ONNX file stays an ONNX file, and a torch model a torch model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from workbench.core import trees
from workbench.core.errors import Unsupported, WorkbenchError, one_line
from workbench.core.signature import Inputs, bind
from workbench.diagnosis.correction import onnx_edits
from workbench.inputs.arguments import Sample, samples
from workbench.loaders import load
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.workloads.tensors.calls import outputs_of
from workbench.workloads.tensors.reference import reference_engine

Tensors = dict[str, torch.Tensor]
Before = Callable[[Tensors], Tensors]
After = Callable[[list[torch.Tensor], Tensors], list[torch.Tensor]]

# What says how a user's data is read and judged, which the steps do not change.
_INHERITED = (
    *("example", "preprocess", "preprocess_together", "processor", "tokenizer", "feature_extractor", "prompt"),
    *("task", "class_names", "origin"),
)


def wrap(model: Any, inputs: Any = None, before: Before | None = None, after: After | None = None) -> Model:
    """Return a copy of an ONNX file or a torch model with steps around it, to be checked like any other model.

    inputs: one call, on which the steps are exported for an ONNX file.
    before: takes the input tensors by name, and returns those that the model gets.
    after: takes the list of output tensors and the inputs as they were given, and returns as many outputs.
    """
    if callable(inputs) or not (before or after):
        raise WorkbenchError("Pass the model, its inputs, and then a function as before=, as after= or as both.")
    loaded = load(model)
    example = samples(loaded, inputs, ())[0][0] if loaded.has_editable_graph else Sample("", {})
    return edited(loaded, example, {}, before, after)


def edited(
    model: Model, example: Sample, cuts: dict[int, str], before: Before | None = None, after: After | None = None
) -> Model:
    """Return the model with these outputs taken from earlier tensors, and then with the steps around it."""
    steps, result = _Steps(before, after), model
    if isinstance(model, OnnxModel):
        result = _edited_file(onnx_edits.cut(model, cuts) if cuts else model, example, steps)
    elif model.has_torch_module:
        result = _Wrapped(model, steps)
    else:
        raise Unsupported(f"Steps can be put around an ONNX file or a torch model, and {model.name} is neither.")
    vars(result).update({name: getattr(model, name) for name in _INHERITED})
    result.name, result.made_from = f"{model.name}, corrected", model.source_files()
    return result


class _Steps:
    """The user's two functions, with checks on what they return."""

    def __init__(self, before: Before | None, after: After | None) -> None:
        self.before, self.after = before, after

    def prepare(self, given: Tensors) -> Tensors:
        prepared = self.before(dict(given)) if self.before else given
        if not isinstance(prepared, dict) or prepared.keys() != given.keys():
            raise WorkbenchError(f"before must return a dict with the same names: {', '.join(given)}.")
        return {name: prepared[name] for name in given}

    def finish(self, outputs: list[torch.Tensor], given: Tensors) -> list[torch.Tensor]:
        finished = self.after(list(outputs), dict(given)) if self.after else outputs
        if not isinstance(finished, list | tuple) or len(finished) != len(outputs):
            raise WorkbenchError(f"after must return a list with as many tensors as it was given: {len(outputs)}.")
        return list(finished)


def _edited_file(file: OnnxModel, example: Sample, steps: _Steps) -> OnnxModel:
    if not (steps.before or steps.after):
        return file
    given = trees.tensors(trees.to_host(example.inputs))
    try:
        prepared = steps.prepare(trees.to_host(given))
        call = Sample(example.label, trees.with_tensors(example.inputs, prepared.values()))
        outputs = list(trees.tensors(outputs_of(reference_engine(file, [call], "cpu"), [call])[0]).values())
        steps.finish(trees.to_host(outputs), given)
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"The steps raised {one_line(error)}. The inputs are {', '.join(given)}.") from error
    ends = onnx_edits.Example(given, prepared, outputs)
    return onnx_edits.surround(
        file, ends, steps.prepare if steps.before else None, steps.finish if steps.after else None
    )


class _Wrapped(Model):
    kind, description = "torch", "a torch model"
    is_python = has_torch_module = True

    def __init__(self, model: Model, steps: _Steps) -> None:
        super().__init__(model.name)
        self.model, self.steps, self.training = model, steps, model.training
        self.names, self.variadic, self.defaults = model.names, model.variadic, model.defaults

    def __content__(self) -> Any:
        return self.model, self.steps.before, self.steps.after

    def size(self) -> int:
        return self.model.size()

    def module(self, device: str = "cpu") -> nn.Module:
        return _WrappedModule(self.model, self.steps, device)


class _WrappedModule(nn.Module):
    def __init__(self, model: Model, steps: _Steps, device: str) -> None:
        super().__init__()
        self.training, self.model, self.steps = False, model.module(device), steps
        self.call, self.positional_names = model.call, model.positional_names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs: Inputs = bind(self.positional_names(len(args)), args, kwargs)
        given = trees.tensors(inputs)
        outputs = self.call(self.model, trees.with_tensors(inputs, self.steps.prepare(given).values()))
        return trees.with_tensors(outputs, self.steps.finish(list(trees.tensors(outputs).values()), given))

"""Turn a file, a hub name or a Python object into a Model."""

import os
from pathlib import Path
from typing import Any

import torch

from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.core.progress import captured
from workbench.loaders import hub
from workbench.loaders.estimator import EstimatorModel, is_estimator
from workbench.loaders.exported import ExportedModel
from workbench.loaders.identify import identify
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.loaders.python import TorchModel, from_source_file
from workbench.loaders.torchscript import IrModel, ScriptModel, is_ir
from workbench.loaders.weights import with_weights


def load(source: Any, *, weights: Any = None) -> Model:
    """Open a model. `wb.load` describes the arguments."""
    if weights is not None:
        model = with_weights(load(source), weights)
        model.read_from = None
        return model
    if isinstance(source, Model):
        return source
    if isinstance(source, str | os.PathLike):
        stamp, model = files.stamp(source), _from_text(os.fspath(source))
        if model.read_from:  # Python code that has read further files
            stamp = sorted({*stamp, *model.read_from[1]})
        model.read_from = (os.path.abspath(os.path.expanduser(source)), stamp) if stamp else None
        return model
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        with captured():
            return ScriptModel.of(source)
    if isinstance(source, torch.export.ExportedProgram):
        return ExportedModel.of(source)
    if isinstance(source, type):
        raise WorkbenchError(f"{source.__name__} is a class. Pass an instance of it: {source.__name__}(...).")
    if is_estimator(source):
        return EstimatorModel(source)
    if callable(source):
        return TorchModel(source)
    if hasattr(source, "opset_import"):
        return OnnxModel.of(source).with_maps_as_tables()
    hint = " A state dict has no model: load it into its module first." if isinstance(source, dict) else ""
    raise WorkbenchError(
        f"A model is a path, a hub name, an nn.Module or a function, not a {type(source).__name__}.{hint}"
    )


def files_now(model: Model) -> list[tuple[str, int, int]]:
    """Return the present stamps of the files that the model came from."""
    if not model.read_from:
        return []
    paths = model.read_from[0], *(file for file, _, _ in model.read_from[1])
    return sorted({stamp for path in paths for stamp in files.stamp(path)})


def reloaded(model: Model) -> Model:
    """Return the model itself, or a new one if a file that it came from has changed."""
    if not model.read_from or files_now(model) == sorted(model.read_from[1]):
        return model
    new = load(model.read_from[0])
    new.tokenizer, new.preprocess = new.tokenizer or model.tokenizer, new.preprocess or model.preprocess
    return new


def _from_text(text: str) -> Model:
    if text.startswith("hf://"):
        return hub.load_hub(text.removeprefix("hf://"))
    if not os.path.exists(os.path.expanduser(text)):
        if is_ir(text) or "\n" in text:
            return IrModel(text)
        file, _, name = text.rpartition(":")
        if file.endswith(".py"):
            found, example, stamps = from_source_file(files.existing(file), name)
            model = load(found)
            model.name, model.example = f"{Path(file).name}:{name}", example
            model.read_from = text, stamps | set(model.read_from[1] if model.read_from else ())
            return model
    path = files.existing(text)
    if path.is_dir():
        return hub.load_folder(path)
    with captured():
        return identify(path).read(path)

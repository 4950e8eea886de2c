"""A checkpoint's weights, loaded into a copy of a module."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch

from workbench.core import files, snapshot
from workbench.core.errors import WorkbenchError, one_line
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")  # where training loops put the weights
_PREFIXES = ("module.", "_orig_mod.", "model.")  # from DataParallel, torch.compile and Lightning


def with_weights(model: Model, weights: files.PathLike | Mapping[str, Any]) -> Model:
    """Return the model in eval mode. Every weight must be there, and none left over."""
    if not isinstance(model, TorchModel) or not isinstance(model.source, torch.nn.Module):
        raise WorkbenchError(f"weights= is for an nn.Module or its class, and {model.name} is {model.description}.")
    module, name = snapshot.duplicate(model.source), "the weights" if isinstance(weights, Mapping) else weights
    state = weights if isinstance(weights, Mapping) else _read(weights)
    state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    own = module.state_dict(keep_vars=True)
    for prefix in _PREFIXES * 2:
        if not state.keys() & own.keys() and all(str(key).startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    tied = {id(own[key]): value for key, value in state.items() if key in own}  # safetensors keeps one of each
    try:
        module.load_state_dict({key: tied[id(x)] for key, x in own.items() if id(x) in tied} | dict(state))
    except RuntimeError as error:
        raise WorkbenchError(f"{name} does not fit {model.name}: {one_line(str(error).partition(':')[2])}") from None
    loaded = TorchModel(module.eval())
    vars(loaded).update(vars(model), source=loaded.source, origin="")
    loaded.weights_file = "" if isinstance(weights, Mapping) else str(files.existing(weights))
    return loaded


def _read(given: files.PathLike) -> Mapping[str, Any]:
    from safetensors.torch import load_file

    path = files.existing(given)
    try:
        is_safetensors = files.first_bytes(path)[8:10] == b'{"'
        state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise WorkbenchError(
            f"{path} is damaged or holds more than tensors, and loading other objects could run code. "
            "Save model.state_dict() alone."
        ) from None
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"Cannot read weights from {path}: {one_line(error)}") from error
    if not isinstance(state, Mapping):
        raise WorkbenchError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return state

"""What a copy of a transformers model needs, beyond its attributes, to give hidden states and attentions.

transformers collects them through hooks. Which layers get a hook is entered in a registry by the model's constructor,
which never runs for a copy, and the hooks write to a context variable, which cannot be pickled.
"""

import importlib
import sys
from typing import Any

_CAPTURING = "transformers.utils.output_capturing"


def reduce_transformers(value: Any) -> tuple[Any, ...] | None:
    """Return the pickle recipe for a transformers model or for its hooks' collector, and None for anything else."""
    if (capturing := sys.modules.get(_CAPTURING)) is None:
        return None
    if value is vars(capturing).get("_active_collector"):
        return _collector, ()
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if issubclass(type(value), model_class):
        make, arguments, state, *_ = value.__reduce_ex__(4)
        return make, arguments, state, None, None, _restore_and_register
    return None


def _collector() -> Any:
    return importlib.import_module(_CAPTURING)._active_collector


def _restore_and_register(model: Any, state: dict[str, Any]) -> None:
    model.__setstate__(state)
    registry = importlib.import_module(_CAPTURING)._CAN_RECORD_REGISTRY
    # Earlier versions have a plain dict, keyed by the text of the class.
    registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs

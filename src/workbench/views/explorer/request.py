"""From the texts in the Explorer's boxes to a model, its inputs and the settings, and back."""

import functools
import os
from collections.abc import Callable
from typing import Any

from workbench.core import files
from workbench.core.errors import InputError, WorkbenchError
from workbench.inputs.datasets import dataset
from workbench.inputs.datasets.base import Dataset
from workbench.inputs.prompting import is_for_decoding, prompts
from workbench.loaders.model import Model
from workbench.views.explorer.session import Session

Texts = dict[str, Any]  # by each box's name; a checkbox has True or False
FROM_THE_NOTEBOOK, NO_LABELS = ", from the notebook)", "(none)"
SETTINGS = ("reference", "calibration", "more_inputs", "feedback", "task", "max_drop", "max_kl")


def text_for(value: Any) -> str:
    """Write an argument as it would be typed. An object, which cannot be typed, is only named."""
    if value is None or (isinstance(value, list | tuple) and not value):
        return ""
    if isinstance(value, str | os.PathLike | int | float) and "\n" not in str(value):
        return str(value)
    if isinstance(value, Model) and value.read_from:
        return value.read_from[0]
    return f"({name_of(value)}{FROM_THE_NOTEBOOK}"


def name_of(source: Any) -> str:
    if isinstance(source, str | os.PathLike) and "\n" not in str(source):
        return os.path.basename(os.path.normpath(source))
    return name if isinstance(name := getattr(source, "name", None), str) else type(source).__name__


def feedback_text(feedback: dict[str, Any] | None) -> str:
    return ", ".join(f"{name}={output}" for name, output in (feedback or {}).items())


def session_for(texts: Texts, first_texts: Texts, given: dict[str, Any], loaded: Model | None) -> Session:
    """Load what the boxes name. A box that is as it was at first stands for the argument that was `given`."""

    def value(name: str) -> Any:
        if texts[name] == first_texts[name]:
            return given.get(name)
        return _PARSERS.get(name, str)(texts[name]) if texts[name] else None

    if (model := loaded or value("model")) is None:
        raise WorkbenchError("Name a model, or upload its file.")
    settings = {name: x for name, x in given.items() if name not in ("model", "data", *SETTINGS)}
    settings |= {name: found for name in SETTINGS if (found := value(name)) is not None}
    if any(texts[name] != first_texts[name] for name in ("model", "data")):
        settings.pop("expected", None)
    if isinstance(calibration := settings.get("calibration"), str):
        files.existing(calibration)  # Only some precisions read it, and a wrong name should not wait for those.
    return Session(model, value("data"), settings, _reader(texts, value("data")))


def _reader(texts: Texts, data: Any) -> Callable[[Any, Model, Any], Any] | None:
    """Return the function that makes a dataset or prompts of the data, if the boxes ask for either."""
    columns = {"inputs": _names(texts["columns"]), "group": texts["group"] or None}
    columns |= {"label": "" if texts["label"] == NO_LABELS else _names(texts["label"])}
    reading: dict[str, Any] = columns | {"limit": _number("Limit", int, texts["limit"])}
    reading = {name: x for name, x in reading.items() if x is not None}
    decoding = {"chat": texts["chat"], "new_tokens": _number("New tokens", int, texts["new_tokens"])}
    decoding = {name: x for name, x in decoding.items() if x is not None and x is not False}
    if is_for_decoding(data) and (reading or decoding or not texts["decode"]):
        raise InputError("These prompts were made in the notebook. To read them otherwise, type their path as Data.")
    if isinstance(data, Dataset) and reading:
        raise InputError("This dataset was made in the notebook. To read it otherwise, type its path as Data.")
    if is_for_decoding(data) or not (reading or decoding or texts["decode"]):
        return None
    if data is None:
        raise InputError("Name the data: columns, a limit and generating all need some.")

    def read(source: Any, model: Model, reference: Any) -> Any:
        decodes = texts["decode"] or model.takes_as_prompts(source)
        if decoding and not decodes:
            raise InputError("New tokens and the chat template are for generating: tick Generate from the data.")
        source = files.existing(source) if isinstance(source, str) else source
        source = dataset(source, **reading) if reading else source
        reader = reference if model.is_language_file and reference is not None else model
        return prompts(source, reader, **decoding) if decodes else source

    return read


def _names(text: str) -> str | list[str] | None:
    names = [name.strip() for name in text.split(",") if name.strip()]
    return names[0] if len(names) == 1 else names or None


def _number(label: str, kind: type, text: str) -> Any:
    try:
        return kind(text) if text else None
    except ValueError:
        raise InputError(f"{label} is a {'whole number' if kind is int else 'number'}, not {text!r}.") from None


def _share(text: str) -> float:
    number = _number("Max drop", float, text.removesuffix("%") or text)
    return number / 100 if text.endswith("%") else number


def _feedback(text: str) -> dict[str, str | int]:
    pairs = [[side.strip() for side in part.split("=")] for part in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise InputError(f"Feedback is input=output, such as state=1, and not {text!r}.")
    return {name: int(output) if output.isdecimal() else output for name, output in pairs}


_PARSERS: dict[str, Callable[[str], Any]] = {
    "more_inputs": files.matching,
    "feedback": _feedback,
    "max_drop": _share,
    "max_kl": functools.partial(_number, "Max KL", float),
}

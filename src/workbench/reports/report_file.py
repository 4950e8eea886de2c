"""A report's JSON format, and the upgrade from each earlier version."""

import dataclasses
import json
import math
import re
from typing import Any

from workbench.core import files
from workbench.core.codes import Note, code_of
from workbench.core.precisions import FP32, INT8_WEIGHTS
from workbench.core.recipe import Recipe
from workbench.reports.decoding import Continuation, Decoding
from workbench.reports.latency import MachineLoad, Turns
from workbench.reports.metric import Metric
from workbench.reports.ran_as import RanAs
from workbench.reports.request import Request
from workbench.reports.result import FIGURES, Result
from workbench.reports.sharing import shareable

_FORMAT, _VERSION = "inference-workbench report", 3
_DERIVED = ("latency_ms", "kept_in_fp32", "raised_to_8_bits")  # written for other readers, and never read back
_RECORDS = ("decoding", "conditions", "turns", "recipe")
Data = dict[str, Any]


def to_json(report: Any) -> str:
    report = shareable(report)
    content = vars(report) | {"notes": _encode_notes(report.notes), "request": vars(report.request)}
    del content["arguments"], content["made_from"], content["findings"]
    content["results"] = [encode_result(result) for result in report]
    text = json.dumps({"format": _FORMAT, "version": _VERSION} | content, indent=1, allow_nan=False)
    # A list of numbers goes on one line. JSON has no line break inside a string, so this cannot touch one.
    return re.sub(r"\[\n[-+.e\d,\s]+]", lambda numbers: "".join(numbers[0].split()), text) + "\n"


def read(path: files.PathLike) -> Data:
    """Return the fields of a Report."""
    version, data = files.read_json(path, _FORMAT, _VERSION)
    if version == 1:
        data = _from_version_1(data)
    if version < 3:  # The defaults of its other new fields stand for what version 2 did not record.
        data["results"] = [_with_recipe(result) for result in data["results"]]
    results = [decode_result(result) for result in data["results"]]
    return data | {"results": results, "notes": _decode_notes(data["notes"]), "request": Request(**data["request"])}


def encode_result(result: Result) -> Data:
    data = {x.name: getattr(result, x.name) for x in dataclasses.fields(result) if x.metadata.get("saved", True)}
    data |= {name: getattr(result, name) for name in _DERIVED}
    data["metrics"] = [{k: finite(v) for k, v in vars(metric).items()} for metric in result.metrics.values()]
    data |= {name: finite(data[name]) for name in FIGURES}
    data["drift"] = list(map(finite, result.drift))
    data |= {name: data[name] and dataclasses.asdict(data[name]) for name in _RECORDS}
    return data | {"ran_as": result.ran_as and vars(result.ran_as), "notes": _encode_notes(result.notes)}


def finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, tuple):
        return list(map(finite, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode_result(data: Data) -> Result:
    data = {name: value for name, value in data.items() if name not in _DERIVED}
    data |= {name: float(data[name]) for name in FIGURES if data.get(name) is not None}
    data |= {"ran_as": data["ran_as"] and RanAs(**data["ran_as"]), "notes": _decode_notes(data["notes"])}
    data["metrics"] = {metric["name"]: _decode_metric(metric) for metric in data.get("metrics", ())}
    data["recipe"] = Recipe(**data["recipe"])
    data["drift"] = list(map(float, data.get("drift", ())))
    data["conditions"] = MachineLoad(**found) if (found := data.get("conditions")) else None
    data["turns"] = Turns(**turns) if (turns := data.get("turns")) else None
    if decoding := data.get("decoding"):
        data["decoding"] = Decoding(
            **decoding | {"continuations": [Continuation(**x) for x in decoding["continuations"]]}
        )
    return Result(**data)


def _decode_metric(data: Data) -> Metric:
    data |= {name: float(data[name]) for name in ("value", "reference", "drop")}
    data["interval"] = tuple(map(float, data["interval"]))
    data.setdefault("lower_is_better", data["name"] == "wer")  # the only such metric before the flag was saved
    return Metric(**data)


def _encode_notes(notes: list[str]) -> list[Data]:
    return [{"code": code_of(note), "text": note} for note in notes]


def _decode_notes(notes: list[Data]) -> list[str]:
    return [Note(**note) for note in notes]


def _with_recipe(result: Data) -> Data:
    """Versions 1 and 2 listed the layers of a repair, where a result now has a recipe."""
    layers = dict.fromkeys(result.get("kept_in_fp32", ()), FP32.name)
    layers |= dict.fromkeys(result.get("raised_to_8_bits", ()), INT8_WEIGHTS.name)
    return result | {"recipe": {"precision": result["precision"], "layers": layers}, "is_repair": bool(layers)}


def _from_version_1(data: Data) -> Data:
    """Version 1 had no codes, threads or fingerprints. It kept only the limits, and the first call as prose."""
    arguments = re.split(r", (?=[^,\[\]]+: )", prose) if (prose := data.pop("inputs")) else []
    data["request"] = {
        "backends": data.pop("named_backends"),
        "precisions": data.pop("named_precisions"),
        "settings": data.pop("limits"),
        "inputs": {"inputs": dict(argument.partition(": ")[::2] for argument in arguments)},
    }
    for holder in (data, *data["results"]):
        holder["notes"] = [{"text": text} for text in holder["notes"]]
    return data

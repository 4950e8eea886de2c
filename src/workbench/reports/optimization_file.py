"""The JSON format of what `optimize` found. It holds the figures and the recipes, and no model."""

from dataclasses import asdict, fields
from typing import Any

from workbench.core import files
from workbench.core.recipe import Recipe
from workbench.reports.report_file import Data, decode_result, encode_result, finite

FORMAT, VERSION = "inference-workbench optimization", 1
_RESULTS = ("result", "baseline")


def encode(found: Any) -> Data:
    data = {x.name: getattr(found, x.name) for x in fields(found) if x.metadata.get("saved", True)}
    data |= {name: encode_result(data[name]) for name in _RESULTS}
    data["builds"] = [asdict(build) | {"loss": finite(build.loss)} for build in found.builds]
    return data | {name: list(map(asdict, data[name])) for name in ("layers", "model_layers")}


def read(path: files.PathLike) -> Data:
    """Return the fields of an Optimization. Each build and each layer is still a dict of its own fields."""
    _, data = files.read_json(path, FORMAT, VERSION)
    for build in data["builds"]:
        build["recipe"] = Recipe(**build["recipe"])
        build["loss"] = None if build["loss"] is None else float(build["loss"])
    return data | {name: decode_result(data[name]) for name in _RESULTS}

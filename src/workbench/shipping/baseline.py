"""What the gate holds a model against: an earlier report, bundle or model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.backends import registry
from workbench.core import files
from workbench.core.errors import WorkbenchError
from workbench.core.precisions import precision_of
from workbench.core.recipe import Recipe, load_recipe
from workbench.loaders import hub, load
from workbench.loaders.model import Model
from workbench.reports.diff import as_report
from workbench.reports.report import Report
from workbench.shipping.bundle.folder import FORMAT, SETTINGS, read_settings


@dataclass
class Baseline:
    """It has either a report, or a model that can be run again."""

    report: Report | None = None
    model: Model | None = None
    backends: list[str] = field(default_factory=list)  # These two are tried unless others are named.
    recipes: list[Recipe] = field(default_factory=list)
    bundle: Path | None = None  # If the model is a bundle's engine, it has one backend and one recipe.
    options: dict[str, bool] = field(default_factory=dict)  # the optimisers that a bundle is served without

    def source_files(self) -> list[str]:
        if self.bundle:
            return [str(self.bundle / name) for name in (SETTINGS, *read_settings(self.bundle)["sha256"])]
        return self.model.source_files() if self.model else []


def open_baseline(given: Any) -> Baseline:
    if isinstance(given, Baseline):
        return given
    path = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else None
    if path and _format_of(path / SETTINGS) == FORMAT:
        return _of_bundle(path)
    if path and _format_of(path) == FORMAT:
        return _of_bundle(path.parent)
    if isinstance(given, Report) or (path and (path.suffix.lower() in (".json", ".html") or _format_of(path))):
        report = as_report(given)
        return Baseline(report, backends=report.named_backends, recipes=report.named_recipes)
    try:
        model = load(given)
    except WorkbenchError as error:
        raise WorkbenchError(f"The baseline is not a bundle, a model or a report that opens. {error}") from error
    if not model.is_engine:
        return Baseline(model=model)
    precision = model.stored_at if precision_of(model.stored_at).reduced else model.first_precision
    return Baseline(model=model, backends=[registry.native(model).name], recipes=[Recipe(precision)])


def _format_of(path: Path) -> str:
    """A model's file may be large, so only one that starts like JSON is read."""
    is_json = os.path.isfile(path) and files.first_bytes(path).lstrip().startswith(b"{")
    return files.format_of(path) if is_json else ""


def _of_bundle(folder: Path) -> Baseline:
    settings = read_settings(folder)
    try:
        backend, precision = registry.find(settings["backend"]), settings["precision"].removesuffix(" repaired")
        options = {} if settings["runtime"].get("optimise", True) else {"runtime_optimiser": False}
    except (KeyError, AttributeError) as error:
        raise WorkbenchError(f"The bundle {folder} is damaged: its {SETTINGS} is incomplete ({error}).") from None
    model = load(folder / settings["engine"])
    hub.add_saved_preprocessing(model, folder, settings.get("pictures"))
    model.name = settings.get("model", model.name)
    model.prompt, model.class_names = settings.get("text_prefix", ""), settings.get("class_names", [])
    # A bundle of the first release has no recipe.
    recipe = load_recipe(folder / "recipe.json") if "recipe.json" in settings["sha256"] else Recipe(precision)
    return Baseline(None, model, [backend.name], [recipe], folder, options)

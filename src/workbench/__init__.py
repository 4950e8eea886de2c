"""Is a model still right on a backend, how fast is it there, and where does it go wrong?

Names are imported on first use, so that the command line starts without torch.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from workbench.core import file_formats
from workbench.core.errors import Unavailable, Unsupported, WorkbenchError
from workbench.judging import tasks as _tasks  # noqa: F401  (it fills the registry of tasks)

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The loaders cannot import the backends, which bring the file formats, so the two are joined here.
file_formats.add_source(lambda: importlib.import_module("workbench.backends.registry").file_formats())

if TYPE_CHECKING:
    from workbench import inputs
    from workbench.backends.base import Backend, Switch
    from workbench.backends.building import calibrate, load_engine
    from workbench.backends.registry import register_backend
    from workbench.comparison.build import build
    from workbench.comparison.compare import compare
    from workbench.comparison.suite import compare_suite
    from workbench.core.recipe import Recipe, load_recipe
    from workbench.diagnosis.correction.wrapping import wrap
    from workbench.diagnosis.explain import explain
    from workbench.judging.tasks.own_metric import metric
    from workbench.loaders.model import Model
    from workbench.optimizing.optimize import optimize
    from workbench.optimizing.repair import repair
    from workbench.recipes.calibration import Calibration
    from workbench.reports.diff import diff
    from workbench.reports.report import load_report
    from workbench.reports.suite import Check
    from workbench.shipping.gate import gate
    from workbench.shipping.profile import profile
    from workbench.shipping.tuning import tune
    from workbench.views.explorer import Explorer
    from workbench.views.suite_explorer import SuiteExplorer

_HOMES = {
    "build": "comparison.build",
    "load_engine": "backends.building",
    "register_backend": "backends.registry",
    "Backend": "backends.base",
    "Switch": "backends.base",
    "Recipe": "core.recipe",
    "load_recipe": "core.recipe",
    "Calibration": "recipes.calibration",
    "calibrate": "backends.building",
    "compare": "comparison.compare",
    "metric": "judging.tasks.own_metric",
    "load_report": "reports.report",
    "diff": "reports.diff",
    "gate": "shipping.gate",
    "tune": "shipping.tuning",
    "profile": "shipping.profile",
    "Check": "reports.suite",
    "compare_suite": "comparison.suite",
    "explain": "diagnosis.explain",
    "wrap": "diagnosis.correction.wrapping",
    "repair": "optimizing.repair",
    "optimize": "optimizing.optimize",
    "Explorer": "views.explorer",
    "SuiteExplorer": "views.suite_explorer",
}

__all__ = [
    "Backend",
    "Calibration",
    "Check",
    "Explorer",
    "Recipe",
    "SuiteExplorer",
    "Switch",
    "Unavailable",
    "Unsupported",
    "WorkbenchError",
    "build",
    "calibrate",
    "compare",
    "compare_suite",
    "diff",
    "explain",
    "gate",
    "inputs",
    "load",
    "load_engine",
    "load_recipe",
    "load_report",
    "metric",
    "optimize",
    "profile",
    "register_backend",
    "repair",
    "tune",
    "wrap",
]


def load(source: Any, *, weights: Any = None) -> "Model":
    """Open a model: a path, `hf://owner/name`, `file.py:function`, IR text, an nn.Module or a function.

    weights: a state dict or its file, for a Python model. A copy of the model gets them, and is put in eval mode.
    """
    if isinstance(source, str) and source.startswith("hf://"):  # the fork server then imports while this process does
        importlib.import_module("workbench.workers.forkserver").get_ready("workbench.comparison.trial")
    return importlib.import_module("workbench.loaders").load(source, weights=weights)


def __getattr__(name: str) -> Any:
    if name == "inputs":
        return importlib.import_module("workbench.inputs")
    if name in _HOMES:
        return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""An engine that agrees, in a folder with all that it takes to serve it and to check it on another machine."""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.backends import registry
from workbench.backends.engines.engine import Engine
from workbench.comparison.compare import Comparison
from workbench.comparison.saving import on_this_machine
from workbench.core import files, privacy, progress
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.core.fingerprint import known_fingerprint
from workbench.core.recipe import Recipe
from workbench.loaders.model import Model
from workbench.reports.result import Result
from workbench.reports.sharing import shareable
from workbench.shipping.bundle import script
from workbench.shipping.bundle.folder import FORMAT, VERSION, draft_in, move_in, seal, to_replace
from workbench.workloads.base import Checks, Workload
from workbench.workloads.settings import Settings
from workbench.workloads.trial import Trial


def of_engine(engine: Engine, folder: files.PathLike, inputs: Any = None, **settings: Any) -> Path:
    """Check the engine's build in a worker, and bundle it if it agrees."""
    plan = engine.plan
    if engine.built_for is None:
        if inputs is None:
            raise InputError("A loaded engine has no test inputs: pass inputs=, and its original as reference=.")
        recipe, asked = Recipe("as_is"), {"device": engine.device, "threads": plan.threads}
    elif known_fingerprint(plan.model) not in (None, plan.identity):
        raise WorkbenchError("The model has changed since this engine was built, so it cannot be checked. Build again.")
    else:
        recipe, own, asked = engine.built_for
        if inputs is not None:
            raise InputError("This engine is checked on the inputs that it was built for, so leave inputs= out.")
        inputs = own
    with progress.bar():
        comparison = Comparison.of(plan.model, inputs, Settings.of(asked | settings | {"timing": False}))
        [result] = comparison.run([comparison.trial(registry.find(engine.backend), recipe)])
        return save(comparison, result, folder)


def save(comparison: Comparison, result: Result, folder: files.PathLike) -> Path:
    if result.status != "agrees":
        raise WorkbenchError(
            f"Only an engine that agrees is bundled, and {result.name} {result.label}: {result.reason}"
        )
    trial = comparison.trial_of(result)
    if not result.is_fresh:  # A saved report keeps no tensors.
        return save(comparison, next(comparison.run([replace(trial, timing=False)])), folder)
    target = Path(folder).expanduser().absolute()
    with draft_in(target) as draft:
        path = draft / f"model{trial.backend.suffix(comparison.model)}"
        contents = on_this_machine(comparison, result, "bundling", _save_with_checks, result, path)
        settings = {"format": FORMAT, "version": VERSION, "model": shareable(comparison.model.name, "model")}
        settings |= {"backend": result.backend, "precision": result.variant}
        settings |= {"verdict": shareable(repr(result), "reason"), "verified_on": result.hardware}
        settings |= contents.settings | {"runtime": contents.serving.settings} | _preprocessing(comparison, draft)
        result.recipe.save(draft / "recipe.json")
        requirements = _requirements(["numpy", *contents.serving.packages])
        seal(draft, settings, {"check.py": script.source(contents), "requirements.txt": requirements})
        names = [file.name for file in draft.iterdir()]
        _run_check(draft, comparison.settings.timeout)
        progress.stop_if_cancelled()
        move_in(draft, target, to_replace(target, names, comparison.setup.source_files()))
    return target


def _save_with_checks(model: Model, workload: Workload, trial: Trial, result: Result, path: Path) -> Checks:
    return workload.save_with_checks(model, trial, result, path)


def _requirements(packages: list[str]) -> str:
    """Pin the installed versions, without a local suffix such as +cu130, whose builds PyPI does not have."""
    versions = (importlib.metadata.version(_installed(name)).partition("+")[0] for name in packages)
    return "".join(f"{name}=={version}\n" for name, version in zip(packages, versions, strict=True))


def _installed(package: str) -> str:
    name = package.partition("[")[0]
    return next(iter(x for x in (name, f"{name}-gpu") if any(importlib.metadata.distributions(name=x))), name)


def _preprocessing(comparison: Comparison, folder: Path) -> dict[str, Any]:
    """Write the preprocessing that transformers can read back, and return the rest as settings."""
    model = comparison.workload.preparer(comparison.setup)
    for part in (model.tokenizer, model.feature_extractor, model.processor):
        if hasattr(part, "save_pretrained"):
            with progress.captured():
                part.save_pretrained(folder)
    for nested in [x for x in folder.iterdir() if x.is_dir()]:  # further chat templates
        shutil.rmtree(nested)
    privacy.forget_origin(folder)
    pictures = model.processor if isinstance(model.processor, dict) else None
    known = {"pictures": pictures, "text_prefix": model.prompt, "class_names": model.class_names}
    return {name: value for name, value in known.items() if value}


def _run_check(folder: Path, timeout: float) -> None:
    progress.step("running check.py")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONIOENCODING": "utf-8"}
    command, deadline, errors = [sys.executable, str(folder / "check.py")], time.monotonic() + timeout, None
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment, encoding="utf-8", errors="replace"
    ) as check:
        try:
            while errors is None:
                progress.stop_if_cancelled()
                if time.monotonic() > deadline:
                    raise WorkbenchError(f"The bundle was not written, since its check.py took over {timeout:g} s.")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    _, errors = check.communicate(timeout=0.1)
        finally:
            check.kill()
    if check.returncode:
        last = one_line(" ".join(errors.strip().splitlines()[-3:]))
        raise WorkbenchError(f"The bundle was not written, since its check.py fails even here: {last}")

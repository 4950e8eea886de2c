"""What each command does. Its docstring is its help, and it returns its exit code."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import workbench as wb
from workbench.cli.request import request
from workbench.core import sources

_FILES_READ = ("model", "inputs", "prompts", "weights", "more_inputs", "reference", "calibration", "precision")
_COULD_NOT_TELL = 3  # the exit code


def _start_fork_server() -> None:
    """Start the fork server before this process imports torch, so that both import it at once."""
    from workbench.workers import forkserver

    forkserver.get_ready("workbench.comparison.trial")


def _files_read(arguments: argparse.Namespace) -> list[str]:
    return sources.files_of(*(vars(arguments).get(name) for name in _FILES_READ))


def _check_outputs(arguments: argparse.Namespace, what: str, suffixes: tuple[str, ...], flag: str = "out") -> None:
    """Check the paths to save to before the work starts, so that it cannot be lost."""
    from workbench.reports.outline import file_type

    for path in (paths := vars(arguments)[flag]):
        file_type(path, what, suffixes)
    sources.protect(_files_read(arguments), (Path(path).expanduser() for path in paths))


def _exit_code(problems: list[str], undecided: Sequence[str] = ()) -> int:
    """Print what could not be told and then the problems, which come last and are given nowhere else."""
    from workbench.views.outlines import printable

    for line in (*undecided, *(f"FAILED: {problem}" for problem in problems)):
        print(printable(line))
    return 1 if problems else _COULD_NOT_TELL if undecided else 0


def _is_same_file(one: str, other: str) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _slowdown(arguments: argparse.Namespace) -> dict[str, Any]:
    return {} if arguments.max_slowdown is None else {"max_slowdown": arguments.max_slowdown}


def compare(arguments: argparse.Namespace) -> int:
    """Check and time a model on backends and precisions."""
    _start_fork_server()
    from workbench.reports import diff as diffs
    from workbench.reports.report import SUFFIXES
    from workbench.shipping.baseline import open_baseline
    from workbench.views import documents, outlines

    _check_outputs(arguments, "report", SUFFIXES)
    choices, change = {"backends": arguments.backend, "precisions": arguments.precision}, None
    if arguments.baseline is not None:
        diffs.check_max_slowdown(arguments.max_slowdown or 0)
        baseline = open_baseline(arguments.baseline)
        sources.protect(baseline.source_files(), (Path(path).expanduser() for path in arguments.out))
        model, inputs, settings = request(arguments)
        change = wb.gate(model, inputs, baseline=baseline, **choices, **_slowdown(arguments), **settings)
        report = change.after
    elif arguments.max_slowdown is not None:
        raise wb.WorkbenchError("--max-slowdown needs something to compare with: give --baseline.")
    else:
        model, inputs, settings = request(arguments)
        report = wb.compare(model, inputs, **choices, **settings)
    parts, problems = documents.log_outlines(report, change)
    print("\n\n".join(map(outlines.as_text, parts)))
    for path in arguments.out:
        if change and Path(path).suffix.lower() in diffs.SUFFIXES:
            change.save(path, with_report=True)
        elif change and (change.regressions or change.undecided) and _is_same_file(path, arguments.baseline):
            print(f"{path} was left as it is, since the next run would pass against this one.", file=sys.stderr)
        else:
            report.save(path)
    return _exit_code(problems, change.undecided if change else ())


def diff(arguments: argparse.Namespace) -> int:
    """Say what got worse between two saved reports."""
    from workbench.reports.diff import SUFFIXES
    from workbench.views import documents, outlines

    _check_outputs(arguments, "diff", SUFFIXES)
    change = wb.diff(arguments.before, arguments.after, **_slowdown(arguments))
    print(outlines.as_text(documents.without_problems(change)))
    for path in arguments.out:
        change.save(path)
    return _exit_code(change.regressions, change.undecided)


def optimize(arguments: argparse.Namespace) -> int:
    """Search for the fastest or smallest file that is still right, and bundle it. Ctrl-C keeps the best so far."""
    _start_fork_server()
    from workbench.reports.outline import MEASUREMENT_SUFFIXES
    from workbench.shipping.bundle.folder import check_usable

    _check_outputs(arguments, "search's report", MEASUREMENT_SUFFIXES, "report")
    check_usable(Path(arguments.out).expanduser().absolute(), _files_read(arguments))
    model, inputs, settings = request(arguments)
    search = {"backends": arguments.backend, "precisions": arguments.precision, "time_limit": arguments.time_limit}
    found = wb.optimize(model, inputs, goal=arguments.goal, **search, **settings)
    agrees = found.result.status == "agrees"
    if agrees:
        print(found, flush=True)
    for path in arguments.report:
        found.save_report(path)
    if agrees:
        print(f"The bundle is in {found.save_bundle(arguments.out)}.")
    return _exit_code([] if agrees else [found.summary])


def tune(arguments: argparse.Namespace) -> int:
    """Search for the most items a second within a p99 budget."""
    _start_fork_server()
    from workbench.reports.outline import MEASUREMENT_SUFFIXES
    from workbench.views.outlines import as_text

    _check_outputs(arguments, "tuning", MEASUREMENT_SUFFIXES)
    sizes, arguments.batch_size = arguments.batch_sizes or arguments.batch_size, None
    model, inputs, settings = request(arguments)
    search = {"backends": arguments.backend, "precisions": arguments.precision, "p99_ms": arguments.p99_ms}
    tuning = wb.tune(model, inputs, batch_sizes=sizes, **search, **settings)
    print(tuning if tuning.best() else as_text(replace(tuning.outline(), advice="")))
    for path in arguments.out:
        tuning.save(path)
    return _exit_code([] if tuning.best() else [tuning.recommendation])


def profile(arguments: argparse.Namespace) -> int:
    """Give the time of each layer."""
    _start_fork_server()
    from workbench.reports.outline import MEASUREMENT_SUFFIXES

    _check_outputs(arguments, "profile", MEASUREMENT_SUFFIXES)
    model, inputs, settings = request(arguments)
    print(found := wb.profile(model, inputs, arguments.backend, arguments.precision, **settings))
    for path in arguments.out:
        found.save(path)
    return 0


def bundle(arguments: argparse.Namespace) -> int:
    """Check one engine, and write it with its settings, test vectors and a script that checks them."""
    _start_fork_server()
    from workbench.diagnosis.case import JudgedTrial
    from workbench.shipping.bundle import save

    model, inputs, settings = request(arguments)
    case = JudgedTrial.of(model, inputs, arguments.backend, arguments.precision, settings)
    comparison, result = case.comparison, case.result
    if result.status != "agrees":
        return _exit_code([repr(result)])
    print(f"{result.name} {result.label}. The bundle is in {save(comparison, result, arguments.out)}.")
    return 0


def explain(arguments: argparse.Namespace) -> int:
    """Name the layer at which a model goes wrong, the cause and a remedy."""
    _start_fork_server()
    model, inputs, settings = request(arguments)
    call = model, inputs, arguments.backend, arguments.precision
    why = wb.explain(*call, **settings)
    print(why)
    if arguments.reproducer and why.culprit:
        print(f"The reproducer is in {why.save_reproducer(arguments.reproducer)}.")
    if arguments.repair:
        print(
            fix := why.correct() if why.can_correct else wb.repair(*call[:3], arguments.precision or "fp32", **settings)
        )
        if fix.result.status == "agrees":
            print(f"The engine is in {fix.save(arguments.repair)}.")
    return 0 if why.result and why.result.status == "agrees" else 1


def doctor(arguments: argparse.Namespace) -> int:
    """Try each backend on each device, and show the cache."""
    from workbench.doctor import examine

    for line in examine():
        print(line, flush=True)
    return 0


def lab(arguments: argparse.Namespace) -> int:
    """Copy the notebooks into a folder, and open them in JupyterLab."""
    from workbench.lab import copy_notebooks, open_lab

    folder = Path(arguments.folder).expanduser().absolute()
    for file in copy_notebooks(folder):
        print(f"Kept your own {file}")
    print(f"The notebooks are in {folder / 'notebooks'}", flush=True)
    return 0 if arguments.copy_only else open_lab(folder)

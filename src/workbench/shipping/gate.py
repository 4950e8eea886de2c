"""Hold a model against its earlier version. Both are judged on the same inputs, and their engines take turns."""

import copy
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.backends import registry
from workbench.comparison import paired_timing
from workbench.comparison.choices import backend_list, recipe_list
from workbench.comparison.compare import Comparison
from workbench.core import environment, progress
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.precisions import AS_IS
from workbench.core.recipe import Recipe
from workbench.inputs import random
from workbench.inputs.datasets.recording import preparer_for
from workbench.reports.diff import Diff, check_max_slowdown, diff
from workbench.reports.latency import Turns
from workbench.reports.report import Report
from workbench.reports.result import Result
from workbench.reports.slowdown import COULD_NOT_TELL
from workbench.shipping.baseline import Baseline, open_baseline
from workbench.workloads.settings import Settings
from workbench.workloads.trial import Trial

_BUDGET_S = 60.0


def gate(
    model: Any,
    inputs: Any = None,
    *,
    baseline: Any,
    max_slowdown: float = 0.1,
    backends: Sequence[str] | str | None = None,
    precisions: Any = None,
    **settings: Any,
) -> Diff:
    """Compare the model, and find what got worse since the baseline. The new report is the diff's `after`.

    baseline: the earlier bundle's folder, or the earlier model in any form that `load` takes. Its engines are timed in
        turns with the new ones. An earlier report also serves, but can settle only large changes of speed.
    max_slowdown: 0.1 allows 10% more time.
    backends, precisions: by default, those of the baseline. The other arguments are those of `compare`.
    """
    check_max_slowdown(max_slowdown)
    checked, earlier = Settings.of(settings), open_baseline(baseline)
    chosen = backend_list(backends if backends is not None else earlier.backends or None)
    named = recipe_list(precisions if precisions is not None else earlier.recipes or None)
    with progress.bar():
        comparison = Comparison.of(model, inputs, checked)
        report = comparison.full_report(chosen, named)
        report.arguments = inputs, vars(checked)
        return held_against(earlier, comparison, inputs, report, max_slowdown)


def held_against(baseline: Baseline, new: Comparison, inputs: Any, report: Report, max_slowdown: float = 0.1) -> Diff:
    """Return the diff for a report that `new` has made. The report itself stays as it is."""
    if baseline.report is not None:
        return diff(baseline.report, report, max_slowdown=max_slowdown)
    after = replace(report, results=list(map(replace, report)), made_from=report.made_from + baseline.source_files())
    old = _comparison_of(baseline, new, inputs)
    trials = _trials_of(baseline, old, after)
    before = old.report(list(old.run(trials)))
    if baseline.bundle:  # Its engine ran as it is, and goes by the recipe that it was built with.
        [result], [recipe] = before.results, baseline.recipes
        before.results = [replace(result, precision=recipe.precision, recipe=recipe, is_reference=False)]
    # Both were asked the same, although a file may take its inputs in another type or under other names.
    fingerprints = after.request.fingerprints | {"model": before.request.fingerprints["model"]}
    if baseline.bundle and not new.model.is_engine:  # An engine's file does not show whether its source was edited.
        fingerprints = after.request.fingerprints
    before.request = replace(after.request, fingerprints=fingerprints)

    earlier, obstacles = {x.name: (x, trial) for x, trial in zip(before, trials, strict=True)}, dict[str, str]()
    for result in (x for x in after if x.status == "agrees" and x.samples_ms and x.name in earlier):
        obstacles[result.name] = _time_in_turns(old, *earlier[result.name], new, result, 1 + max_slowdown)
    change = diff(before, after, max_slowdown=max_slowdown)
    for pair in change.pairs:
        if obstacle := obstacles.get(pair.name):
            pair.speed = COULD_NOT_TELL
            pair.leave_undecided(obstacle)
        metric = pair.after and pair.after.metric
        if pair.before and metric and not metric.is_distance and metric.name not in pair.before.metrics:
            pair.leave_undecided(f"Its baseline has no {metric.name}: {pair.before.reason}", "less accurate")
    return change


def _comparison_of(baseline: Baseline, new: Comparison, inputs: Any) -> Comparison:
    """The earlier model gets the new one's inputs, and any preprocessing that it lacks. It is its own reference."""
    assert baseline.model
    model = preparer_for(None, baseline.model, new.workload.preparer(new.setup))
    model.task = new.model.task or new.setup.original.task
    settings = replace(new.settings, device=new.device, reference=None, expected=None, timing=False)
    if model.device:  # A compiled file is never taken as a reference unasked, and without one it would not be scored.
        settings.reference = copy.copy(model)
        settings.reference.device = None
    if baseline.bundle:
        model.prompt = baseline.model.prompt
        settings = replace(settings, calibration=None, options=baseline.options)
    if inputs is None and new.model.example is not None:
        inputs = new.model.example
    elif inputs is None and (new.model.signature or new.model.hints):
        inputs = random(new.model)
    is_renamed = len(model.names) == len(new.model.names) and set(model.names).isdisjoint(new.model.names)
    if is_renamed and isinstance(inputs, Mapping) and inputs.keys() == set(new.model.names):
        inputs = tuple(inputs[name] for name in new.model.names)
    try:
        old = Comparison.of(model, inputs, settings)
        old.run_reference()
    except InputError as error:
        advice = "Give inputs that both versions take, or make a new baseline if the change is meant."
        raise InputError(f"The baseline cannot run on these inputs: {str(error).rstrip('.')}. {advice}") from error
    return old


def _trials_of(baseline: Baseline, old: Comparison, after: Report) -> list[Trial]:
    if baseline.bundle:
        return [old.trial(registry.find(baseline.backends[0]), Recipe(AS_IS.name))]
    trials = [old.trial_of(result) for result in after]
    possible = [trial for trial in trials if not old.refusal(trial)]
    if trials and not possible and (refusal := old.refusal(trials[0])):
        raise WorkbenchError(f"The baseline runs on none of these backends and precisions: {refusal.reason}")
    return possible


def _time_in_turns(old: Comparison, before: Result, trial: Trial, new: Comparison, after: Result, limit: float) -> str:
    """Give both results their times from one worker. Return what prevented that, if anything did."""
    if not before.ran_as:
        return f"Its baseline did not run: {before.reason}"
    sides = [(old, trial), (new, new.trial_of(after))]
    builds = [part for x, own in sides for part in (x.setup.frozen.snapshot, x.run_reference(), own)]
    imports = [name for x, own in sides for name in (*own.backend.imports(x.model, own.asked), *x.workload.imports)]
    budget = environment.number("WORKBENCH_GATE_S", "seconds", _BUDGET_S)
    label = f"{after.name} and its baseline"
    task = new.setup.task(label, paired_timing.time_pair, limit, budget, *builds, imports=imports, per_step=True)
    if (outcome := new.setup.run(task)).failure:
        return f"It could not be timed in turns with its baseline: {outcome.reason}"
    pairing, (hardware, timings) = uuid.uuid4().hex, outcome.value
    for result, (rounds, timing) in zip((before, after), timings, strict=True):
        result.set_timing(*timing)
        result.turns, result.hardware = Turns(pairing, rounds), hardware
    return ""

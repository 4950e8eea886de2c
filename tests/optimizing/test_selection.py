"""The rules by which a search picks its winner, with no model in them."""

import math

import numpy as np
import pytest

from workbench.core.recipe import Recipe
from workbench.judging import intervals
from workbench.optimizing import costs, splits
from workbench.optimizing.harms import Harms
from workbench.optimizing.held_out_checks import HeldOutChecks
from workbench.optimizing.ladder import Ladder, Move
from workbench.recipes.weight_formats import Role, WeightLayer
from workbench.reports.decoding import Continuation, Decoding
from workbench.reports.metric import Metric
from workbench.reports.result import Result

BUDGET, RUNS = 0.01, 600


def held_out_result(random, items, true_drop, churn):
    """The reference is right on nine items in ten. A share `churn` of the items changes in each direction for free."""
    lost, gained = 0.9 * true_drop + churn, churn
    kinds = random.choice(4, items, p=[0.9 - lost, lost, gained, 0.1 - gained])
    metric = intervals.of_means("accuracy", kinds % 2 == 0, kinds < 2).finished(exact=False, max_drop=BUDGET)
    status = "differs" if metric.drop > BUDGET else "agrees" if metric.has_evidence else "unchecked"
    return Result("eager", "int8", status, metrics={"accuracy": metric})


def winners_drop(random, items, true_drops, churn):
    """Ask about every build for as long as the rule allows, which is the worst that a search can do."""
    checks, winner = HeldOutChecks(), 0.0
    for true_drop in true_drops:
        if checks.are_open and checks.accept(held_out_result(random, items, true_drop, churn)):
            winner = true_drop
    return winner


@pytest.mark.parametrize(("items", "churn"), [(200, 0), (350, 0), (550, 0.005), (2000, 0.02)])
def test_a_winner_loses_over_twice_the_budget_in_at_most_one_run_in_twenty(items, churn):
    random, just_bad = np.random.default_rng(0), [2.01 * BUDGET] * 30
    assert np.mean([winners_drop(random, items, just_bad, churn) > 2 * BUDGET for _ in range(RUNS)]) <= 0.05


@pytest.mark.parametrize("spoilt_share", [1, 0.2, 0.02])
def test_the_same_holds_for_an_error_that_may_lie_in_a_few_items(spoilt_share):
    random, items, added = np.random.default_rng(0), 1000, (1 + 2.01 * BUDGET) ** 2 - 1

    def result():
        theirs, is_spoilt = random.normal(size=items), random.random(items) < spoilt_share
        ours = theirs + is_spoilt * random.normal(0, math.sqrt(added / spoilt_share), items)
        values = (math.sqrt(np.mean(x**2)) for x in (ours, theirs))
        metric = intervals.metric_of("rmse", *values, items, False, lower_is_better=True)
        metric = intervals.of_errors(metric, ours**2, theirs**2, is_root=True).finished(exact=False, max_drop=BUDGET)
        return Result("eager", "int8", "differs" if metric.drop > BUDGET else "agrees", metrics={"rmse": metric})

    def lets_one_through(checks):
        return any(checks.are_open and checks.accept(result()) for _ in range(2))

    assert np.mean([lets_one_through(HeldOutChecks()) for _ in range(RUNS)]) <= 0.05


def test_a_good_build_is_still_accepted():
    random = np.random.default_rng(0)
    assert np.mean([winners_drop(random, 1000, [0.1 * BUDGET], 0.002) > 0 for _ in range(100)]) > 0.9


@pytest.mark.parametrize(("kl_by_prompt", "is_accepted"), [([0.03, 0.04, 0.03], True), ([0.001, 0.11, 0.001], False)])
def test_prompts_that_disagree_with_each_other_are_weak_evidence(kl_by_prompt, is_accepted):
    mean = float(np.mean(kl_by_prompt))
    metric = Metric("kl", mean, 0, mean, (mean - 0.005, mean + 0.005), 300, False, 0.04, is_distance=True)
    decoding = Decoding(1, continuations=[Continuation("", [], [kl] * 100, [], 0) for kl in kl_by_prompt])
    result = Result("eager", "int4_weights", "agrees", metrics={"kl": metric}, decoding=decoding)
    assert HeldOutChecks().accept(result) == is_accepted


@pytest.mark.parametrize(("batches", "size", "repeats"), [(1, 2, 1), (1, 40, 1), (3, 1, 1), (9, 16, 1), (90, 64, 5)])
def test_each_item_has_one_use_and_so_has_each_group(batches, size, repeats):
    keys = [[(batch * size + row) // repeats for row in range(size)] for batch in range(batches)]
    found = splits.split(keys, decodes=False, calibrates=True)
    parts = [[keys[n][row] for n, rows in x.items() for row in rows] for x in vars(found).values()]
    assert sum(map(len, parts)) == batches * size and sum(len(set(x)) for x in parts) == batches * size // repeats
    assert parts[0] and 2 * len(parts[2]) >= batches * size


def test_the_search_gets_a_sample_of_all_the_data_and_not_of_its_start():
    found = splits.split([[(n, row) for row in range(32)] for n in range(800)], decodes=False, calibrates=True)
    assert sum(map(len, found.search.values())) == 512 and max(found.search) > 600


@pytest.mark.parametrize("misjudged_by", [0.1, 1, 10, math.inf])
@pytest.mark.parametrize("needed", [0, 1, 37, 200, 201])
def test_a_few_builds_find_the_lowest_rung_that_will_do(needed, misjudged_by):
    ladder = Ladder(Recipe("int8"), [Move(f"layer{n}", "fp32", 0.98**n) for n in range(200)], Harms({}))
    built = []

    def excess(recipe):
        built.append(count := len(recipe.layers))
        return min(1, 0.98 ** (count - needed)) if count >= needed else 1 + misjudged_by * (needed - count) / 50

    assert [None, *ladder.climb(excess)][-1] == (needed if needed <= 200 else None)
    assert len(built) == len(set(built)) <= 18


def test_a_layer_that_would_be_no_faster_is_left_alone_and_a_costly_one_is_raised_last():
    layers = [WeightLayer((name,), Role.LINEAR, 32, 32) for name in ("slow", "quick", "large")]
    saved = {"slow": -0.1, "quick": 0.1, "large": 5.0}
    start = costs.leaving_slow_layers(Recipe("int8"), layers, saved)
    moves = costs.moves_for_speed(start, saved, Harms({"slow": 9.0, "large": 2.0, "quick": 1.0}))
    assert start.layers == {"slow": "fp32"} and [move.layer for move in moves] == ["quick", "large"]

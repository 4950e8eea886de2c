"""Simulated samples with a known true drop: how often does the interval cover it, and how often does it agree?"""

import numpy as np
import pytest

import workbench as wb
from workbench.judging import intervals
from workbench.judging.tasks.regression import Regression


def estimate(task, got, want, labels=None, groups=None, index=0):
    labels = [None] * len(want) if labels is None else labels
    ours, theirs = ([task.score(*row, 0) for row in zip(side, want, labels, strict=True)] for side in (got, want))
    return task.estimates(ours, theirs, groups)[index]


def rmse(now, before, groups=None):
    both = np.sqrt(np.square([now, before]).mean(1))
    metric = intervals.metric_of("rmse", *both, len(now), False, lower_is_better=True)
    return intervals.of_errors(metric, np.square(now), np.square(before), groups, is_root=True)


def shares(draw, true_drop, budget=0.01, samples=300):
    """Return the share of the samples whose interval covers the true drop, and the share that agree."""
    random = np.random.default_rng(0)
    found = [draw(random).finished(exact=False, max_drop=budget) for _ in range(samples)]
    covered = np.mean([x.interval[0] <= true_drop <= x.interval[1] for x in found])
    return covered, np.mean([x.drop <= budget and x.has_evidence for x in found])


@pytest.mark.parametrize("items", [30, 1000])
@pytest.mark.parametrize("noise", [1e-4, 1e-2, 0.3])
@pytest.mark.parametrize("freedom", [5, 1000])
def test_the_interval_of_rmse_covers_and_narrows_with_the_error(items, noise, freedom):
    def draw(random):
        before = random.standard_t(freedom, items) * np.sqrt(1 - 2 / freedom)
        return rmse(before + random.normal(0, noise, items), before)

    covered, agreed = shares(draw, np.hypot(1, noise) - 1)
    assert covered >= 0.93 and (agreed == 1) == (items == 1000 and noise < 0.3)
    assert np.ptp(draw(np.random.default_rng(0)).finished(exact=False).interval) < 12 * noise / np.sqrt(items)


@pytest.mark.parametrize("noise", [1e-3, 0.3])
@pytest.mark.parametrize("name", ["mae", "r2", "rmse without labels"])
def test_the_other_intervals_of_a_regression_cover(name, noise):
    def draw(random):
        want = random.normal(size=(60, 1))
        got, labels = want + random.normal(0, noise, want.shape), want + random.normal(0, 0.5, want.shape)
        if name == "rmse without labels":
            return estimate(Regression(), got, want)
        return estimate(Regression(), got, want, labels, index=["rmse", "mae", "r2"].index(name))

    true_drop = {"mae": np.hypot(1, 2 * noise) - 1, "r2": noise**2}.get(name, noise)
    assert shares(draw, true_drop, samples=200)[0] >= 0.93


@pytest.mark.parametrize("noise", [0.02, 0.5])
def test_the_interval_of_ndcg_covers(noise):
    """Each query has one relevant candidate among five."""

    def ndcg(random, queries):
        want = random.normal(size=(queries, 5)) + [1.5, 0, 0, 0, 0]
        got = want + random.normal(0, noise, want.shape)
        return [1 / np.log2(2 + (side > side[:, :1]).sum(1)) for side in (got, want)]

    now, before = map(np.mean, ndcg(np.random.default_rng(1), 400_000))
    assert shares(lambda random: intervals.of_means("ndcg", *ndcg(random, 100)), 1 - now / before)[0] >= 0.93


@pytest.mark.parametrize("items", [100, 400, 480, 600, 1000])
@pytest.mark.parametrize("rare", [0.007, 0.02, 1])
def test_three_times_the_budget_of_rmse_rarely_agrees(items, rare):
    def draw(random):
        before, bad = random.normal(size=items), random.random(items) < rare
        return rmse(before + bad * np.sqrt((1.03**2 - 1) / rare) + random.normal(0, 1e-3, items), before)

    assert shares(draw, 0.03, samples=600)[1] <= 0.05


@pytest.mark.parametrize("items", [100, 480])
def test_rare_bad_items_rarely_agree_without_labels(items):
    def draw(random):
        want = random.normal(size=(items, 1))
        return estimate(Regression(), want + (random.random((items, 1)) < 0.09**2) + 1e-3, want)

    assert shares(draw, 0.09, budget=0.03, samples=150)[1] <= 0.05


@pytest.mark.parametrize("items", [60, 300, 600])
@pytest.mark.parametrize("rare", [0, 0.003, 0.03])
def test_f1_with_sentences_that_are_spoilt_whole(items, rare):
    def draw(random):
        true = random.geometric(0.35, items) - 1
        right = random.binomial(true, 0.85)
        kept = right * (random.random(items) >= rare)
        return intervals.of_f1("f1", *(list(map(intervals.Counts, true, true, x)) for x in (kept, right)))

    covered, agreed = shares(draw, rare, samples=200)
    assert covered >= 0.93 and (agreed <= 0.05 or rare < 0.03)
    assert agreed == 1 or rare or items < 600


@pytest.mark.parametrize("count", [20, 110, 200])
def test_groups_that_fail_together_count_as_one_draw(count):
    def draw(random):
        groups = np.repeat(np.arange(count), random.integers(1, 20, count))
        return intervals.of_means("accuracy", (random.random(count) >= 0.03)[groups], np.ones(len(groups)), groups)

    covered, agreed = shares(draw, 0.03)
    assert covered >= 0.93 and agreed <= 0.05


def test_the_bootstrap_covers_a_continuous_metric():
    task = wb.metric(lambda labels, outputs: np.square(labels - outputs).mean(), higher_is_better=False)

    def draw(random):
        want = random.normal(size=60)
        return estimate(task, want + random.normal(0, 0.05, 60), want, want + random.normal(size=60))

    assert shares(draw, 0.05**2, samples=100)[0] >= 0.93


def test_a_metric_that_rests_on_a_few_items_needs_more_of_them():
    task = wb.metric(lambda labels, outputs: (outputs[labels] > 0.5).mean(), higher_is_better=True)

    def draw(random):
        labels = np.arange(400) < 20
        return estimate(task, 1.0 * labels * (random.random(400) >= 0.03), 1.0 * labels, labels)

    covered, agreed = shares(draw, 0.03, samples=30)
    assert covered >= 0.93 and agreed <= 0.05

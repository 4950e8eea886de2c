import numpy as np
import pytest

from workbench.judging import intervals


@pytest.mark.parametrize("items", [20, 100, 1000])
@pytest.mark.parametrize(
    ("accuracy", "lost", "gained"),
    [(0.9, 0, 0), (0.9, 0.002, 0), (0.9, 0.01, 0), (0.9, 0.03, 0), (0.9, 0.02, 0.02), (0.6, 0.15, 0.05), (1, 0.04, 0)],
)
def test_the_interval_covers_the_true_drop_in_accuracy(items, accuracy, lost, gained):
    random, covered = np.random.default_rng(0), []
    for _ in range(600):
        draws = random.random(items)
        theirs = draws < accuracy
        ours = (draws >= lost) & (draws < accuracy + gained)
        low, high = intervals.of_means("accuracy", ours, theirs).finished(exact=False).interval
        covered.append(low <= (lost - gained) / accuracy <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("items", [20, 200])
@pytest.mark.parametrize("rare", [0, 0.01, 0.05])
def test_the_interval_covers_a_score_with_noise_and_rare_failures(items, rare):
    random, covered = np.random.default_rng(0), []
    for _ in range(600):
        theirs = random.uniform(0.5, 1, items)
        ours = (theirs + random.normal(0, 0.002, items)) * (random.random(items) >= rare)
        low, high = intervals.of_means("score", ours, theirs).finished(exact=False).interval
        covered.append(low <= rare <= high)
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("rare", [0.003, 0.02, 0.2])
def test_the_interval_covers_a_ratio_of_totals(rare):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        sizes = random.integers(1, 20, 60)
        kept = sizes * (random.random(60) >= rare)
        estimate = intervals.of_pooled("share", lambda x: (kept[x].sum() / sizes[x].sum(), 1.0), 60)  # noqa: B023
        low, high = estimate.finished(exact=False).interval
        covered.append(low <= rare <= high)
    assert np.mean(covered) >= 0.93


def test_the_items_that_are_said_to_settle_it_do():
    def unchanged(items):
        return intervals.of_means("accuracy", [1] * items, [1] * items).finished(exact=False, max_drop=0.01)

    few = unchanged(50)
    assert not few.has_evidence and few.caveat == f"needs about {few.items_needed} items"
    few = unchanged(few.items_needed)
    assert few.has_evidence
    assert not few.is_settled and few.caveat == f"not settled: needs about {few.items_needed} items"
    assert unchanged(few.items_needed).is_settled and not unchanged(few.items_needed * 2 // 3).is_settled


def agrees(ours, theirs, budget):
    metric = intervals.of_means("accuracy", ours, theirs).finished(exact=False, max_drop=budget)
    return metric.drop <= budget and metric.has_evidence


@pytest.mark.parametrize("items", [20, 60, 100, 130, 160, 200, 300, 600])
@pytest.mark.parametrize(("accuracy", "churn"), [(1, 0), (0.9, 0), (0.9, 0.02), (0.6, 0.05)])
def test_a_drop_of_three_times_the_budget_rarely_agrees_at_any_size(items, accuracy, churn):
    draws = np.random.default_rng(0).random((500, items))
    ours, theirs = (draws >= 0.03 * accuracy + churn) & (draws < accuracy + churn), draws < accuracy
    assert np.mean([agrees(*sample, 0.01) for sample in zip(ours, theirs, strict=True)]) <= 0.05


def test_a_healthy_build_agrees_on_enough_items():
    draws = np.random.default_rng(0).random((300, 900))
    ours, theirs = (draws >= 0.003) & (draws < 0.903), draws < 0.9
    assert np.mean([agrees(*sample, 0.01) for sample in zip(ours, theirs, strict=True)]) >= 0.99

"""A new task is one class and one line of the registry."""

import pytest
import torch
import transformers
from tiny_transformers import table
from torch import nn

import workbench as wb
from workbench.cli import main
from workbench.core.tasks import TASKS, DataNeeds
from workbench.judging import intervals
from workbench.judging.tasks.criterion import Criterion
from workbench.views.changed_items import changed_html


class Direction(Criterion):
    """The model says whether a price goes up or down."""

    name = "direction"
    architectures = "ForMultipleChoice"
    needs = DataNeeds(labels="texts")
    unlabelled_drops = {"right_direction": 0.2}

    def answers(self, outputs, batch):
        return ["+1" if value > 0 else "-1" for value in outputs.flatten().tolist()]

    def score(self, answer, reference, label, item):
        return answer == (label or reference)

    def estimates(self, ours, theirs, groups):
        return [intervals.of_means("right_direction", ours, theirs, groups)]

    def changes(self, ours, theirs):
        return {n: {"trend": "reversed", "loss": 1} for n in range(len(ours)) if ours[n] != theirs[n]}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, "direction", f"{__name__}:Direction")


class Change(nn.Module):
    """It subtracts two large prices, which bf16 cannot tell apart."""

    def __init__(self):
        super().__init__()
        self.subtract = nn.Linear(2, 1, bias=False)
        self.subtract.weight.data = torch.tensor([[-1.0, 1.0]])

    def forward(self, prices):
        return self.subtract(prices)


@pytest.fixture
def prices(tmp_path):
    steps = [1, -1] * 32
    before = [4096 + 32 * n for n in range(len(steps))]
    after = [price + step for price, step in zip(before, steps, strict=True)]
    path = table(tmp_path / "prices.csv", before=before, after=after, label=[f"{step:+}" for step in steps])
    return wb.inputs.dataset(path, inputs=["before", "after"], label="label")


def test_it_decides_on_a_table_and_survives_a_saved_report(prices, tmp_path):
    choices = {"backends": "eager", "precisions": ["fp32", "bf16"], "device": "cpu", "timing": False}
    report = wb.compare(Change().eval(), prices, task="direction", **choices)
    report.save(tmp_path / "report.json")
    for exact, rounded in (report, wb.load_report(tmp_path / "report.json")):
        assert (exact.status, exact.metric.name, exact.metric.value) == ("agrees", "right_direction", 1)
        assert (rounded.status, rounded.metric.value, rounded.metric.max_drop) == ("differs", 0.5, 0.2)
        assert len(rounded.changed()) == 32 and "<b>trend</b> reversed" in changed_html(rounded)


def test_it_is_explained(prices):
    found = wb.explain(Change().eval(), prices, "eager", "bf16", task="direction", device="cpu")
    assert (found.result.metric.name, found.culprit) == ("right_direction", "subtract")


def test_it_decides_what_tune_may_choose(prices):
    choices = {"backends": "eager", "precisions": ["fp32", "bf16"], "threads": [1], "batch_sizes": [8]}
    tuning = wb.tune(Change().eval(), prices, task="direction", device="cpu", **choices)
    assert {x.precision: x.status for x in tuning} == {"fp32": "agrees", "bf16": "differs"}
    assert tuning.best().precision == "fp32"


def test_it_claims_its_own_models():
    sizes = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    assert wb.load(transformers.BertForMultipleChoice(transformers.BertConfig(**sizes))).task == "direction"


def test_the_help_and_the_messages_list_it(prices, capsys):
    with pytest.raises(SystemExit):
        main(["compare", "--help"])
    assert "direction" in capsys.readouterr().out
    with pytest.raises(wb.WorkbenchError, match=r"transcription \(of sound files\), direction, a function"):
        wb.compare(Change().eval(), prices, task="trend")

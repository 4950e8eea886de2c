"""explain, repair and optimize on each task, with one layer that spoils the answers at 4 bits."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_absolute_error
from tiny_transformers import WORDS, sentences, word_tokenizer
from torch import nn

import workbench as wb
from workbench.inputs import held_out
from workbench.optimizing import splits
from workbench.workloads import workload_for
from workbench.workloads.settings import Settings
from workbench.workloads.setup import Setup

UNTIMED = {"device": "cpu", "timing": False}


class Network(nn.Module):
    """In `delicate`, huge weights that meet no activation leave the others no 4-bit level of their own."""

    def __init__(self, first, outputs):
        super().__init__()
        self.first, self.delicate, self.last = first, nn.Linear(32, 30), nn.Linear(30, outputs, bias=False)
        self.register_buffer("used", torch.arange(32) > 0)
        self.delicate.weight.data[:, 0] = 4
        with torch.random.fork_rng(devices=[]):
            self.exact = nn.Linear(32, 32, bias=False)  # It loses nothing at 4 bits, and so can stay there.
        self.exact.weight.data = 1.875 * torch.eye(32)

    def forward(self, x):
        return self.last(self.delicate(self.exact(self.first(x)) / 1.875 * self.used))


class Reader(Network):
    def __init__(self, outputs, read):
        super().__init__(nn.Embedding(len(WORDS), 32), outputs)
        self.read = read

    def forward(self, input_ids, attention_mask):
        return self.read(super().forward(input_ids), attention_mask)


def reader(outputs, read, length=64):
    model = wb.load(Reader(outputs, read).eval())
    model.tokenizer = word_tokenizer(pad_token="<pad>", model_max_length=length)
    return model


def on_features(task, outputs=1):
    model = Network(nn.Linear(8, 32), outputs).eval()
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(480, 8)).astype("float32")).add_prefix("x")
    if outputs == 1:
        frame["target"] = model(torch.tensor(frame.to_numpy())).detach()[:, 0] + 0.1 * torch.randn(480)
    frame["patient"] = np.arange(480) % 240  # The two rows of each lie in different batches.
    data = wb.inputs.dataset(frame, label="target" if outputs == 1 else "", group="patient", batch_size=48)
    return model, data, task


def tagging(folder):
    model = reader(3, lambda scores, mask: scores, length=8)
    model.class_names = ["O", "I-PER", "I-LOC"]
    return model, wb.inputs.dataset(sentences(160)), "tagging"


def ranking(folder):
    model = reader(1, lambda scores, mask: (scores * mask[..., None]).sum(1))
    frame = pd.DataFrame({"query": np.repeat(list(dict.fromkeys(sentences(99)))[:80], 5), "passage": sentences(400)})
    return model, frame.sample(frac=1, random_state=0), "ranking"


def question_answering(folder):
    paragraphs = [{"context": f"{x} {x[::-1]}", "qas": [{"question": "w1", "answers": []}]} for x in sentences(160)]
    (path := folder / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    model = reader(2, lambda scores, mask: scores.unbind(2), length=12)
    return model, wb.inputs.dataset(path, label=""), "question_answering"


CASES = {
    "regression": lambda folder: on_features("regression"),
    "multilabel": lambda folder: on_features("multilabel", 3),
    "own metric": lambda folder: on_features(wb.metric(mean_absolute_error, higher_is_better=False)),
    "tagging": tagging,
    "ranking": ranking,
    "question_answering": question_answering,
}
BUDGETS = {"ranking": 0.04, "question_answering": 0.35}  # between what these models lose at 8 bits and at 4


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_layer_that_spoils_a_task_is_named_and_raised(case, tmp_path):
    model, data, task = CASES[case](tmp_path)
    settings = {"task": task, "max_drop": BUDGETS.get(case, 0.12), **UNTIMED}
    assert wb.explain(model, data, "eager", "int4_weights", **settings).culprit == "delicate"
    fix = wb.repair(model, data, "eager", "int4_weights", time_limit=600, **settings)
    assert fix.result.status == "agrees" and fix.raised_to_8_bits == ["delicate"] and fix.held_out, fix
    best = wb.optimize(model, data, goal="size", backends="eager", time_limit=600, **settings)
    assert best.result.status == "agrees" and best.result.size_mb < best.baseline.size_mb, best


@pytest.mark.parametrize("case", ["regression", "tagging", "ranking", "question_answering"])
def test_a_split_cuts_through_no_group_and_no_long_text(case, tmp_path):
    model, data, task = CASES[case](tmp_path)
    workload = workload_for(Setup(model, Settings("cpu", task=task)), data)
    split = splits.split(workload.item_keys(), decodes=False, calibrates=True)

    def owners(items):
        batches = workload.only(items).recording.batches
        return {x for batch in batches for x in batch.groups or [window.item for window in batch.details]}

    parts = [owners(items) for items in (split.search, split.calibration, split.verdict)]
    assert all(parts) and sum(map(len, parts)) == len(set.union(*parts))


def test_a_repair_is_judged_on_groups_that_its_search_did_not_see():
    model, data, task = on_features("regression")
    fix = wb.repair(model, data, "eager", "int4_weights", task=task, max_drop=0.12, time_limit=600, **UNTIMED)
    assert fix.result.status == "agrees" and fix.held_out == ["240 items"] and fix.result.metric.items == 240, fix
    workload = fix.comparison.workload
    rows = (row for batch in workload.recording.batches for row in held_out.item_digests(batch.inputs))
    judged = [group for group, row in zip(workload.recording.groups, rows, strict=True) if row not in workload.searched]
    assert len(set(judged)) == 120

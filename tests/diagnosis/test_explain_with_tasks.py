"""With each task, a stale layer is found from the items that it harms, and those items are drawn."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from tiny_transformers import WORDS, sentences, word_tokenizer
from torch import nn

import workbench as wb

READINGS = {
    "regression": lambda scores: scores.sum(1)[:, 0],
    "multilabel": lambda scores: scores.sum(1),
    "ranking": lambda scores: scores.sum(1)[:, :1],
    "tagging": lambda scores: scores,
    "question_answering": lambda scores: (scores[..., 0], scores[..., 1]),
}


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.words, self.head, self.read = nn.Embedding(len(WORDS), 8), nn.Linear(8, 3, bias=False), read
        self.middle = nn.Linear(8, 8, bias=False)

    def forward(self, input_ids, attention_mask):
        return self.read(self.head(self.middle(self.words(input_ids))) * attention_mask[..., None])


@pytest.mark.parametrize("task", [*READINGS, "own metric"])
def test_a_stale_layer_is_named(task):
    original = Reader(READINGS.get(task, READINGS["regression"])).eval()
    stale = copy.deepcopy(original)
    stale.middle.reset_parameters()
    model, texts = wb.load(stale), sentences(48)
    model.tokenizer = word_tokenizer(pad_token="<pad>")
    data = pd.DataFrame({"text": texts})
    if task in ("ranking", "question_answering"):
        data["question"] = np.repeat(WORDS[3:9], 8)
    elif task == "own metric":
        tokens = model.tokenizer(texts, padding=True, return_tensors="pt")
        data["label"] = (original(tokens.input_ids, tokens.attention_mask).detach() + 0.1 * torch.randn(48)).numpy()
        task = wb.metric(lambda labels, outputs: np.abs(labels - outputs).mean(), higher_is_better=False)
    why = wb.explain(model, data, "eager", task=task, reference=original, device="cpu")
    assert (why.result.code, why.culprit, why.cause) == ("metric_drop", "middle", "different weights"), why
    changed = why.result.changed()
    assert len(changed) and changed["loss"].is_monotonic_decreasing
    assert changed["input"].iloc[0] in why.result.side_by_side().data
    assert why.result.plot().data

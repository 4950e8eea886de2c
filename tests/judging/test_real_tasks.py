"""Real models on real data: the reference's figures equal those of a plain script."""

import json
import re
import string
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from models import CORPUS, one
from seqeval.metrics import f1_score
from sklearn.metrics import ndcg_score

import workbench as wb
from workbench.cli import main

DATA = CORPUS / "tasks"
pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.skipif(not DATA.is_dir(), reason="there is no corpus")]


@torch.no_grad()
def test_entity_f1_is_seqevals():
    model = wb.load("hf://dslim/bert-base-NER")
    result = one(model, wb.inputs.dataset(DATA / "wikigold.conll", limit=60), "eager")
    blocks = [x for x in (DATA / "wikigold.conll").read_text().split("\n\n") if "-DOCSTART-" not in x]
    true, found = [], []
    for block in blocks[:60]:
        words, tags = zip(*map(str.split, block.strip().splitlines()), strict=True)
        encoded = model.tokenizer(list(words), is_split_into_words=True, return_tensors="pt")
        best = model.source(**encoded).logits[0].argmax(1).tolist()
        found.append([model.class_names[best[encoded.word_to_tokens(n).start]] for n in range(len(words))])
        true.append(list(tags))
    assert (result.status, result.metric.items) == ("agrees", 60)
    assert result.metric.reference == pytest.approx(f1_score(true, found), abs=1e-3)


@torch.no_grad()
def test_ndcg_is_scikit_learns(tmp_path):
    name, table = "hf://cross-encoder/ms-marco-MiniLM-L6-v2", DATA / "wikiqa_dev.tsv"
    choices = "--limit 200 --backend onnxruntime --precision int8 --device cpu --no-timing"
    main(["compare", name, "--inputs", str(table), *choices.split(), "--out", str(tmp_path / "report.json")])
    [result], model, found = wb.load_report(tmp_path / "report.json"), wb.load(name), []
    for _, rows in pd.read_csv(table, sep="\t", quoting=3)[:200].groupby("QuestionID"):
        encoded = model.tokenizer(list(rows.Question), list(rows.Sentence), padding=True, return_tensors="pt")
        if len(rows) > 1:
            found.append(ndcg_score([rows.Label], model.source(**encoded).logits.T, k=10))
    assert result.metric.items == len(found) and result.status != "agrees"  # so few queries cannot show that
    assert result.metric.reference == pytest.approx(np.mean(found), abs=1e-3)


def squad_f1(answer, truth):
    plain = ("".join(x for x in text.lower() if x not in string.punctuation) for text in (answer, truth))
    found, true = (re.sub(r"\b(a|an|the)\b", " ", text).split() for text in plain)
    shared = sum((Counter(found) & Counter(true)).values())
    return shared and 2 / (len(found) / shared + len(true) / shared)


@torch.no_grad()
def test_the_f1_of_answers_is_squads():
    model, path = wb.load("hf://distilbert/distilbert-base-cased-distilled-squad"), DATA / "xquad_en.json"
    result = one(model, wb.inputs.dataset(path, limit=60), "eager")
    paragraphs = [x for article in json.loads(path.read_text())["data"] for x in article["paragraphs"]]
    found = []
    for context, asked in [(x["context"], asked) for x in paragraphs for asked in x["qas"]][:60]:
        encoded = model.tokenizer(asked["question"], context, return_token_type_ids=False, return_tensors="pt")
        outputs, inside = model.source(**encoded), [n for n, part in enumerate(encoded.sequence_ids()) if part == 1]
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        _, first, last = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 30)
        answer = context[encoded.token_to_chars(first).start : encoded.token_to_chars(last).end]
        found.append(max(squad_f1(answer, x["text"]) for x in asked["answers"]))
    assert (result.status, result.metric.items) == ("agrees", 60)
    assert result.metric.reference == pytest.approx(np.mean(found), abs=1e-3)

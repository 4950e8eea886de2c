"""Entities, rankings and answers, each held against a plain count."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from models import one
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import ndcg_score
from tiny_transformers import SIZES, WORDS, sentences, word_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

import workbench as wb
from workbench.judging.tasks.tagging import entities_of

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


class Lookup(nn.Module):
    """Each token has its own scores, whatever stands around it."""

    def __init__(self, scores, read=lambda scores, mask: scores):
        super().__init__()
        self.scores, self.read = nn.Embedding.from_pretrained(scores), read

    def forward(self, input_ids, attention_mask):
        return self.read(self.scores(input_ids), attention_mask)


def loaded(module, task, tokenizer, names=()):
    model = wb.load(module.eval())
    model.task, model.tokenizer, model.class_names = task, tokenizer, list(names)
    return model


def piece_tokenizer(**settings):
    """It splits "w3x" in two, and puts special tokens around each text."""
    vocabulary = {word: number for number, word in enumerate([*WORDS, "##x"])}
    plain = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    plain.post_processor = processors.BertProcessing(("<eos>", 2), ("<eos>", 2))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", **settings)


@pytest.mark.parametrize("prefixes", ["I", "BI", "BIES"])
def test_entities_are_those_that_seqeval_reads(prefixes):
    tags = ["O", *(f"{prefix}-{name}" for prefix in prefixes for name in ("PER", "WORK-OF-ART"))]
    for row in np.random.default_rng(0).choice(tags, (200, 8)).tolist():
        assert entities_of(row) == {(name, start, last + 1) for name, start, last in get_entities(row)}


@pytest.mark.parametrize("side", ["right", "left"])
def test_tags_follow_their_words_through_pieces_and_windows(side, tmp_path):
    random, scores = np.random.default_rng(0), torch.randn(len(WORDS) + 1, len(TAGS))
    texts = [text.split() for text in sentences(40)]
    found = [[TAGS[scores[WORDS.index(word)].argmax()] for word in words] for words in texts]
    true = [[tag if random.random() < 0.8 else "O" for tag in tags] for tags in found]
    lines = (
        [f"{word}{'x' * random.integers(3)} NN {tag}" for word, tag in zip(*x, strict=True)]
        for x in zip(texts, true, strict=True)
    )
    (path := tmp_path / "train.txt").write_text("-DOCSTART- -X- O\n\n" + "\n\n".join(map("\n".join, lines)))
    tokenizer = piece_tokenizer(model_max_length=12, padding_side=side)
    good, bad = (
        loaded(Lookup(x), "tagging", tokenizer, TAGS) for x in (scores, scores * torch.tensor([1, 1, 1, 0, 0]))
    )
    report = wb.compare(bad, path, reference=good, backends="eager", precisions="fp32", device="cpu", timing=False)
    report.save(tmp_path / "report.json")
    [result] = wb.load_report(tmp_path / "report.json")
    assert (result.status, result.metric.items) == ("differs", 40)
    assert result.metric.reference == pytest.approx(f1_score(true, found))
    worst = result.changed().iloc[0]
    assert worst["input"].replace("x", "").split() == texts[worst["item"]] and "(LOC)" in worst["lost"]
    assert "<b>LOC</b></small></mark>" in result.side_by_side().data


def tagged(scores, rename):
    """Texts that are tagged as these scores tag them, in other names."""
    texts = [text.split() for text in sentences(200)]
    tags = [[rename(TAGS[scores[WORDS.index(word)].argmax()]) for word in words] for words in texts]
    return pd.DataFrame({"tokens": texts, "tags": tags})


def test_losing_a_class_that_the_labels_name_otherwise_is_no_gain():
    scores = torch.randn(len(WORDS) + 1, len(TAGS))
    places = scores.argmax(1, keepdim=True) >= TAGS.index("B-LOC")
    good, bad = (
        loaded(Lookup(x), "tagging", piece_tokenizer(), TAGS) for x in (scores, scores.where(~places, torch.eye(5)[0]))
    )
    result = one(bad, tagged(scores, lambda tag: tag.replace("LOC", "GPE").lower()), "eager", reference=good)
    assert result.metric.value > result.metric.reference > 0.3
    assert result.code == "lost_class" and "LOC" in result.reason
    assert any("Only the labels have gpe" in note for note in result.notes)


def test_entities_that_the_reference_hardly_finds_leave_it_to_the_numbers():
    scores, unrelated = torch.randn(2, len(WORDS) + 1, len(TAGS))
    good, bad = (loaded(Lookup(x), "tagging", piece_tokenizer(), TAGS) for x in (scores, unrelated))
    result = one(bad, tagged(unrelated, str), "eager", reference=good)
    assert result.status == "differs" and not result.metric.decides


def test_a_ranking_is_judged_query_by_query():
    random, scores = np.random.default_rng(0), torch.randn(len(WORDS), 1)
    frame = pd.DataFrame({"query": np.repeat(WORDS[3:13], 12), "passage": sentences(120)}).sample(
        frac=1, random_state=0
    )
    frame["score"] = [float(sum(scores[WORDS.index(x)] for x in text.split())) for text in frame.passage]
    frame["label"] = (frame.score + random.normal(0, 1, 120)).clip(0, 3).round()

    def ranker(scores):
        module = Lookup(scores, lambda scores, mask: (scores * mask[..., None]).sum(1))
        return loaded(module, "ranking", word_tokenizer(pad_token="<pad>"))

    result = one(ranker(scores.roll(1)), frame.drop(columns="score"), "eager", reference=ranker(scores))
    expected = np.mean([ndcg_score([x.label], [x.score], k=10) for _, x in frame.groupby("query")])
    assert (result.status, result.metric.name, result.metric.items) == ("differs", "ndcg_at_10", 10)
    assert result.metric.reference == pytest.approx(expected)
    assert set(result.changed()["input"]) == set(frame["query"]) and result.side_by_side().data.count("<ol") == 20
    unlabelled = one(ranker(-scores), frame[["query", "passage"]], "eager", reference=ranker(scores))
    assert (unlabelled.status, unlabelled.metric.reference) == ("differs", pytest.approx(1))


def test_an_answer_is_found_in_any_window_of_a_long_passage(tmp_path):
    def reader(start, end):
        scores = torch.zeros(len(WORDS) + 1, 2)
        scores[WORDS.index(start), 0] = scores[WORDS.index(end), 1] = 5
        module = Lookup(scores, lambda scores, mask: scores.unbind(2))
        return loaded(module, "question_answering", piece_tokenizer(model_max_length=20))

    def paragraph(n):
        asked = {"question": "w1 w2", "answers": [{"text": "nothing"}, {"text": f"The w1 w{n + 5}, w2"}]}
        return {"context": f"{'w0 ' * 3 * n}w1 w{n + 5} w2 w3{' w0' * 9}", "qas": [asked]}

    (path := tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": list(map(paragraph, range(20)))}]})
    )
    result = one(reader("w1", "w3"), path, "eager", reference=reader("w1", "w2"))
    assert (result.status, result.metric.items, result.metric.reference) == ("differs", 20, 1)
    assert (result.metric.value, result.metrics["exact_match"].value) == (pytest.approx(6 / 7), 0)
    assert result.changed().set_index("item").loc[19, "answer"] == "w1 w24 w2 w3"


@pytest.mark.parametrize(
    ("head", "settings", "task"),
    [
        ("TokenClassification", {}, "tagging"),
        ("QuestionAnswering", {}, "question_answering"),
        ("SequenceClassification", {"num_labels": 1}, "ranking"),
        ("SequenceClassification", {"num_labels": 1, "problem_type": "regression"}, "regression"),
        ("SequenceClassification", {"problem_type": "multi_label_classification"}, "multilabel"),
    ],
)
def test_a_transformers_model_brings_its_task_and_still_takes_plain_texts(head, settings, task):
    config = transformers.BertConfig(vocab_size=len(WORDS), **SIZES, **settings)
    model = wb.load(getattr(transformers, f"BertFor{head}")(config).eval())
    model.tokenizer = word_tokenizer(pad_token="<pad>")
    assert model.task == task
    assert one(model, wb.inputs.dataset(sentences(8)), "eager").status == "agrees"

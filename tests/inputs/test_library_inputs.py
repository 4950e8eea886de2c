"""Texts, labels and tables are read as the tokenizer, the model's configuration and pandas read them."""

import json

import pytest
import torch
import transformers
from models import mlp
from tiny_transformers import WORDS, blocks, saved, sentences, table, word_tokenizer

import workbench as wb
from workbench.inputs.datasets import tables

RATINGS = ["1", "2", "3", "4", "5"]


def with_classes(names):
    model = wb.load(mlp())
    model.task, model.class_names, model.tokenizer = "classification", names, word_tokenizer(pad_token="<pad>")
    return model


def labels_read(source, model, **settings):
    return torch.cat([labels for _, labels in wb.inputs.dataset(source, model, **settings)]).tolist()


def labelled(folder, labels):
    return table(folder / "data.csv", text=sentences(len(labels)), label=labels)


@pytest.mark.parametrize(
    "names", [["TRUE", "FAKE"], sorted(map(str, range(12))), RATINGS, ["-1", "0", "1"], ["a", "A"], ["1_0", "0_1"]]
)
def test_a_label_that_is_a_class_name_means_that_class_even_if_it_looks_like_a_number(names, tmp_path):
    model, numbers = with_classes(names), list(range(len(names)))
    assert labels_read(labelled(tmp_path, names), model) == numbers
    assert labels_read([(torch.ones(1, 16), [name]) for name in names], model) == numbers


def test_the_whole_column_decides_whether_numerals_are_names(tmp_path):
    model = with_classes(RATINGS)
    assert labels_read(labelled(tmp_path, [1.0, 4.0]), model) == [0, 3]
    assert labels_read(labelled(tmp_path, [1, 4, 0]), model, limit=2) == [1, 4]
    with pytest.raises(wb.WorkbenchError, match="Row 3 .* '7', which is none"):
        labels_read(labelled(tmp_path, [5, 7]), model)
    with pytest.raises(wb.WorkbenchError, match="'5', which is a class's name, while other labels count"):
        labels_read(labelled(tmp_path, [0, 5]), model)


def test_a_model_may_have_very_many_classes(tmp_path):
    model = with_classes([f"class {n}" for n in range(100_000)])
    assert labels_read(labelled(tmp_path, ["Class_99999", "7"]), model) == [99_999, 7]


def test_imagenets_own_folders_suit_a_model_that_names_imagenets_classes(tmp_path):
    from timm.data import ImageNetInfo

    known = ImageNetInfo()
    names = [known.index_to_description(n, detailed=False) for n in range(1000)]
    for number in (0, 217, 517):
        (folder := tmp_path / known.index_to_label_name(number)).mkdir()
        blocks(8, 8).save(folder / "picture.JPEG")
    assert labels_read(tmp_path, with_classes(names)) == [0, 217, 517]
    assert labels_read(tmp_path, with_classes(["English springer", "tench"]), limit=2) == [1, 0]


def xlnet():
    sizes = {"d_model": 32, "d_inner": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    config = transformers.XLNetConfig(vocab_size=len(WORDS), pad_token_id=0, num_labels=4, **sizes)
    return transformers.XLNetForSequenceClassification(config), word_tokenizer(pad_token="<pad>", padding_side="left")


def gpt2(pad_token_id):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.3, "bos_token_id": 2, "eos_token_id": 2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), pad_token_id=pad_token_id, num_labels=4, **sizes)
    return transformers.GPT2ForSequenceClassification(config), word_tokenizer()


@pytest.mark.parametrize(
    "make", [xlnet, lambda: gpt2(2), lambda: gpt2(None)], ids=["on the left", "with the model's token", "not at all"]
)
def test_texts_are_padded_so_that_each_gets_the_answer_that_it_gets_alone(make, tmp_path):
    (module, tokenizer), texts = make(), sentences(32)
    model = wb.load(saved(tmp_path, module.eval(), tokenizer))
    alone = torch.cat([module(tokenizer(x, return_tensors="pt")["input_ids"]).logits for x in texts])
    together = torch.cat([module(**inputs).logits for inputs, _ in wb.inputs.dataset(texts, model)])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
    assert model.tokenizer.pad_token == tokenizer.pad_token


@pytest.mark.parametrize("text", ["w1 w2\nw3", "w1\tw2", "w1\tw2\nw3", 'w1 "w2"\n\nw3', '"w1" w2'])
@pytest.mark.parametrize("name", ["data.tsv", "data.csv"])
def test_a_table_from_pandas_may_quote_a_line_break_or_a_tab(text, name, tmp_path):
    items = wb.inputs.dataset(table(tmp_path / name, text=["w4", text, "w5"], label=[0, 1, 0])).items
    assert [(item.source, item.label) for item in items] == [("w4", "0"), (text, "1"), ("w5", "0")]


@pytest.mark.parametrize("row", [{"text": ["w3 w4", "w5"], "label": 0}, {"text": "w3", "label": [0, 1]}])
def test_a_list_in_jsonl_never_becomes_the_text_of_a_list(row, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    model = wb.load(lambda input_ids: input_ids)
    model.task, model.tokenizer = "classification", word_tokenizer(pad_token="<pad>")
    with pytest.raises(wb.WorkbenchError, match="Row 1 of data.jsonl has .*a list where"):
        list(wb.inputs.dataset(tmp_path / "data.jsonl", model))


def test_jsonl_keeps_its_spaces_and_may_have_lists_in_other_columns(tmp_path):
    (path := tmp_path / "data.jsonl").write_text(json.dumps({"prompt": " a\n", "label": "b ", "tags": [1]}))
    assert [(item.source, item.label) for item in wb.inputs.dataset(path).items] == [(" a\n", "b")]
    assert [(item.source, item.label) for item in tables.read_prompts(path).items] == [(" a\n", None)]


def test_the_label_column_is_not_also_an_input(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="both an input and the label"):
        wb.inputs.dataset(table(tmp_path / "rows.csv", a=[1, 2], label=[0, 1]), inputs=["a", "Label"], label="label")


def test_a_table_of_one_long_line_is_refused(tmp_path):
    (tmp_path / "x.csv").write_text(",".join(f"c{n}" for n in range(200_000)))
    with pytest.raises(wb.WorkbenchError, match="no rows below its header"):
        wb.inputs.dataset(tmp_path / "x.csv")


@pytest.mark.parametrize("column", ["text", "words"])
@pytest.mark.parametrize("first", ["see cat.png", "play song.wav"])
def test_a_text_may_end_in_a_file_name(column, first, tmp_path):
    path = table(tmp_path / "x.csv", **{column: [first, "w1"]}, label=[0, 1])
    assert [item.content for item in wb.inputs.dataset(path).items] == [(first,), ("w1",)]


@pytest.mark.parametrize("as_text", [True, False])
def test_a_page_shows_a_picture_only_if_the_item_is_that_file(as_text, tmp_path):
    def always(answer):
        def forward(input_ids):
            return torch.eye(2)[[answer] * len(input_ids)]

        model = wb.load(forward)
        model.tokenizer = word_tokenizer(pad_token="<pad>")
        return model

    blocks(8, 8).save(tmp_path / "private.png")
    data = wb.inputs.dataset([str(tmp_path / "private.png")] if as_text else tmp_path)
    settings = {"backends": ["eager"], "precisions": ["fp32"], "timing": False, "device": "cpu"}
    report = wb.compare(always(0), data, reference=always(1), task="classification", **settings)
    assert len(report.results[0].changed()) == 1
    assert ('<img alt="" src="data:image' in report.save(tmp_path / "page.html").read_text()) != as_text

"""Each kind of table gives the same items."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from models import convnet, mlp, one
from PIL import Image

import workbench as wb
from workbench.core import errors

FRAME = pd.DataFrame({"text": ["a fine film", "NA", "1.50"], "label": [1, 0, 1], "author": ["a", "b", "a"]})

KINDS = ["frame", "parquet", "xlsx", "titled.xlsx", "jsonl", "json", "lines.json", "datasets", "streamed datasets"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table_gives_the_same_items(kind, tmp_path):
    source = tmp_path / f"data.{kind}"
    if kind == "parquet":
        FRAME.to_parquet(source)
    elif kind == "xlsx":
        FRAME.to_excel(source)
    elif kind == "titled.xlsx":
        with pd.ExcelWriter(source) as writer:
            FRAME.to_excel(writer, index=False, startrow=3, startcol=1)
            writer.sheets["Sheet1"]["A2"] = "Reviews of March"
    elif "json" in kind:
        FRAME.to_json(source, orient="records", lines=kind != "json")
    elif kind == "frame":
        source = FRAME.set_axis([7, 7, 2])
    else:
        source = pytest.importorskip("datasets").Dataset.from_pandas(FRAME)
        source = source if kind == "datasets" else source.to_iterable_dataset()
    items = wb.inputs.dataset(source, group="author").items
    assert [(x.source, int(x.label), x.group) for x in items] == list(FRAME.itertuples(index=False, name=None))


def test_a_hugging_face_dataset_brings_its_pictures_and_its_own_order_of_classes():
    datasets = pytest.importorskip("datasets")
    Image.new("RGB", (8, 8), "red").save(picture := io.BytesIO(), "JPEG")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    source = datasets.Dataset.from_dict(
        {"image": [{"bytes": picture.getvalue(), "path": None}], "label": [0]}, features
    )
    model = wb.load(convnet())
    model.class_names = ["Dog", "Cat"]
    [(pixels, labels)] = wb.inputs.dataset(source, model)
    assert pixels[0, :, 0, 0].round().tolist() == [1, 0, 0] and labels.tolist() == [1]


@pytest.mark.parametrize("kind", ["frame", "csv", "csv from R", "lists"])
def test_features_keep_their_values_and_their_gaps(kind, tmp_path):
    values = np.array([[0.1, 7, 3], [np.nan, 8, 1e-9]], np.float32)
    source = pd.DataFrame(values, columns=["a", "b", "c"]).assign(y=[0, 1])
    if "csv" in kind:
        source.to_csv(source := tmp_path / "data.csv", na_rep="NA" if "R" in kind else "")
    elif kind == "lists":
        source = pd.DataFrame({"x": list(values), "y": [0, 1]})
    [(inputs, labels)] = wb.inputs.dataset(source, mlp(), batch_size=2)
    np.testing.assert_array_equal(inputs, values)
    assert labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("gap.csv", "a,b,c,price\n1,,3,9\n4,5,6,8\n"),
        ("titled.csv", "Sales of March\n\na,b,c,price\n1,n/a,3,9\n4,5,6,8\n"),
        ("excel.csv", "sep=;\na;b;c;price\n1;;3;9\n4;5;6;8\n"),
        ("gap.jsonl", '{"a": 1, "c": 3, "price": 9}\n{"a": 4, "b": 5, "c": 6, "price": 8}\n'),
        ("gap.xlsx", {"a": [1, 4], "b": ["n/a", 5], "c": [3, 6], "price": [9, 8]}),
    ],
)
def test_a_gap_in_the_first_row_leaves_the_features_in_their_order(name, content, tmp_path):
    path = tmp_path / name
    path.write_text(content) if isinstance(content, str) else pd.DataFrame(content).to_excel(path, index=False)
    [(inputs, labels)] = wb.inputs.dataset(path, mlp(), label="price", batch_size=2)
    np.testing.assert_array_equal(inputs, [[1, np.nan, 3], [4, 5, 6]])
    assert labels.tolist() == [9, 8]


def test_a_workbooks_texts_keep_their_zeros(tmp_path):
    pd.DataFrame({"text": ["007", "010"], "label": [0, 1]}).to_excel(tmp_path / "x.xlsx", index=False)
    assert [item.source for item in wb.inputs.dataset(tmp_path / "x.xlsx").items] == ["007", "010"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.feather", "a", r"\.parquet or \.xlsx.*CoNLL.*SQuAD or COCO"),
        ("x.parquet", "a", "Cannot read .* as Parquet"),
        ("x.xlsx", "a", "Cannot read .* as Excel"),
        ("x.conll", "a O\nb\n", "Line 2 of x.conll has 1 fields"),
        ("x.conll", "\n", "no items in x.conll"),
        ("x.json", '{"data": [{"paragraphs": [{}]}]}', "not SQuAD JSON"),
        ("x.json", '{"data": [{"paragraphs": [{"context": null, "qas": [{"question": "a"}]}]}]}', "a context is null"),
        ("x.json", '{"rows": []}', r"\.parquet or \.xlsx.*CoNLL.*SQuAD or COCO"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        one(mlp(), tmp_path / name)


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    FRAME.to_excel(tmp_path / "x.xlsx")
    monkeypatch.setattr(errors.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(wb.Unavailable, match="extra 'tables'"):
        wb.inputs.dataset(tmp_path / "x.xlsx")


def test_a_folder_of_sounds_is_heard_through_the_models_own_extractor(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolution = {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [40]}
    config = transformers.Wav2Vec2Config(**sizes, **convolution, id2label={0: "yes", 1: "no"})
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    for name, length in {"no/a.wav": 800, "no/b.flac": 400, "yes/a.wav": 800}.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(tmp_path / "data" / name, 0.1 * np.sin(np.arange(length)), 8000)
    model = wb.load(tmp_path / "model")
    sounds, labels = zip(*wb.inputs.dataset(tmp_path / "data", model), strict=True)
    assert [x.shape[1] for x in sounds] == [1600, 1600, 800] and torch.cat(labels).tolist() == [1, 0, 1]
    assert float(sounds[0].std()) == pytest.approx(1, abs=0.01)
    assert one(model, tmp_path / "data", "eager").metrics["accuracy"].items == 3

import json

import numpy as np
import pytest
import torch
from models import convnet, mlp, one
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb

ROWS = [("a fine, café film", "1"), ('he said "no"', "0"), ("NA", "1")]
CSV = 'text,label\n"a fine, café film",1\n"he said ""no""",0\nNA,1\n'
TABLES = {
    "plain.csv": CSV.encode(),
    "excel.csv": b"\xef\xbb\xbf" + CSV.replace("\n", "\r\n").encode() + b",\r\n\r\n",
    "semicolons.csv": ';\nText ;Label;\na fine, café film;1;\n;;\n"he said ""no""";0;\nNA;1;\n'.encode(),
    "index.csv": ',sentence,label\n0,"a fine, café film",1.0\n1,"he said ""no""",0.0\n2,NA,1.0'.encode(),
    "titled.csv": f"Film reviews,\n,\n{CSV}".encode(),
    "exported.csv": f"sep=,\n# Exported on Monday, at noon\n{CSV}".encode(),
    "corpus.tsv": 'sentence\tlabel\na fine, café film\t1\nhe said "no"\t0\nNA\t1\n'.encode(),
    "excel.tsv": 'label\twords\n1\ta fine, café film\n0\t"he said ""no"""\n1\tNA\n'.encode(),
    "lines.jsonl": "\n\n".join(json.dumps({"id": 1, "text": text, "label": int(y)}) for text, y in ROWS).encode(),
}


def picture(path, colour, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)


def labels_of(data):
    return torch.cat([labels for _, labels in data]).tolist()


def named(model, names):
    model = wb.load(model)
    model.class_names = names
    return model


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it_gives_the_same_items(name, tmp_path):
    (tmp_path / name).write_bytes(TABLES[name])
    items = wb.inputs.dataset(tmp_path / name).items
    assert [(item.source, float(item.label)) for item in items] == [(text, float(y)) for text, y in ROWS]


def test_a_title_is_never_taken_for_the_header_and_an_item_never_for_a_title(tmp_path):
    (tmp_path / "x.csv").write_text("Film reviews,\nwords,stars\nfine,1\n")
    with pytest.raises(wb.WorkbenchError, match="Row 1 of x.csv must name its columns"):
        wb.inputs.dataset(tmp_path / "x.csv")
    (tmp_path / "x.csv").write_text("text\nfine\nsheer, class\n")
    assert [item.source for item in wb.inputs.dataset(tmp_path / "x.csv").items] == ["fine", "sheer, class"]


def test_a_quote_that_never_closes_swallows_no_rows(tmp_path):
    (tmp_path / "x.tsv").write_text('text\tlabel\n" so it begins\t1\nand ends "\t0\n')
    assert len(wb.inputs.dataset(tmp_path / "x.tsv")) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "title,body,stars\na,b,1\n", "Its columns are: 'title', 'body', 'stars'"),
        ("x.csv", "text,label\na,1\nb,\n", "Row 3 of x.csv has nothing in the column 'label'"),
        ("x.csv", "text,label\na,1\nb,c,0\n", "line 3"),
        ("x.csv", "a.png,1\nb.png,0\n", "first row must name them"),
        ("x.csv", "picture,label\ngone.png,1\n", "Row 2 of x.csv names gone.png"),
        ("x.csv", "text,label\n", "no rows"),
        ("x.csv", "", "x.csv"),
        ("x.jsonl", '{"text": "a"}\n{"text": \n', "Line 2 of x.jsonl"),
        ("x.json", "[1]", "not COCO JSON"),
    ],
)
def test_a_bad_table_is_named_with_its_row(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.inputs.dataset(tmp_path / name)


def test_labels_are_numbers_or_class_names_in_any_case(tmp_path, monkeypatch):
    picture(tmp_path / "in/pictures/a.png", "red")
    (table := tmp_path / "in/x.csv").write_text(
        "file,class\npictures/a.png,TABBY_CAT\npictures\\a.png,dog\npictures/a.png,1"
    )
    monkeypatch.chdir(tmp_path)
    model = named(convnet(), ["Dog", "tabby, tabby cat"])
    assert labels_of(wb.inputs.dataset(table, model)) == [1, 0, 1]
    table.write_text("file,class\npictures/a.png,dog\npictures/a.png,cow")
    with pytest.raises(wb.WorkbenchError, match="Row 3 of x.csv has the label 'cow', which is none of the model's"):
        one(model, table, task="classification")


def test_an_unreadable_picture_is_named_before_any_build(tmp_path):
    for name in ("a/0.png", "a/1.png", "b/0.png"):
        picture(tmp_path / name, "red")
    (tmp_path / "b/1.png").write_bytes(b"cut short")
    with pytest.raises(wb.WorkbenchError, match="b/1.png"):
        one(convnet(), tmp_path, task="classification")


def test_class_folders_take_turns_and_say_what_they_skip(tmp_path):
    for name in ("cat/0.png", "cat/1.png", "dog/0.png", ".ipynb_checkpoints/0.png"):
        picture(tmp_path / name, "red")
    (tmp_path / "cat/notes.txt").write_text("mine")
    assert labels_of(wb.inputs.dataset(tmp_path, convnet(), limit=2)) == [0, 1]
    assert labels_of(wb.inputs.dataset(tmp_path, named(convnet(), ["Dog", "Cat"]))) == [1, 0, 1]
    result = one(convnet(), tmp_path, "eager", task="classification")
    assert result.metric.items == 3 and any("notes.txt" in note for note in result.notes)


def test_coco_boxes_become_corners_in_the_prepared_picture(tmp_path):
    picture(tmp_path / "val/a.png", "red", (40, 20))
    coco = {
        "images": [{"id": 5, "file_name": "a.png", "width": 80, "height": 40}],
        "annotations": [{"image_id": 5, "bbox": [10, 4, 20, 8], "category_id": 3}],
        "categories": [{"id": 3, "name": "car"}],
    }
    (tmp_path / "annotations").mkdir()
    (path := tmp_path / "annotations/instances_val.json").write_text(json.dumps(coco))
    [(pixels, [label])] = wb.inputs.dataset(path, named(convnet(), ["bus", "Car"]))
    assert pixels.shape == (1, 3, 20, 40)
    assert label["boxes"].tolist() == [[5, 2, 15, 6]] and label["labels"].tolist() == [1]


@pytest.mark.parametrize("kind", ["loader", "torch dataset", "list", "dicts", "arrays"])
def test_a_limit_cuts_any_stream_of_batches(kind):
    x, y = torch.randn(10, 16), torch.arange(10)
    pairs = list(zip(x.split(4), y.split(4), strict=True))
    source = {
        "loader": DataLoader(TensorDataset(x, y), 4),
        "torch dataset": TensorDataset(x, y),
        "list": pairs,
        "dicts": [{"input": a, "labels": b} for a, b in pairs],
        "arrays": [(a.numpy(), b.numpy()) for a, b in pairs],
    }[kind]
    data = wb.inputs.dataset(source, mlp(), limit=6)
    assert np.concatenate([labels for _, labels in data]).tolist() == list(range(6))


def test_a_generator_is_refused_since_a_second_pass_would_be_empty():
    with pytest.raises(wb.WorkbenchError, match="only once"):
        wb.inputs.dataset(batch for batch in [])

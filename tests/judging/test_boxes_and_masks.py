"""Boxes and masks are read as the model's own processor reads them, or they are refused."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from models import one
from PIL import Image
from tiny_transformers import blocks, table
from torch import nn

import workbench as wb
from workbench.judging.tasks import boxes

PICTURES = torch.rand(2, 3, 640, 640)


@pytest.mark.parametrize("foreground", [1, 255])
def test_white_is_the_foreground_only_if_no_mask_has_another(foreground):
    truth = torch.zeros(4, 8, 8, dtype=torch.long)
    truth[:2, :4] = 1
    scores = nn.functional.one_hot(truth, 2).movedim(-1, 1).float()
    truth *= foreground
    if foreground == 1:
        truth[:, 6:] = 255
    assert one(nn.Identity(), [(scores, truth)], "eager", task="segmentation").metric.reference == 1


def test_where_every_pixel_has_one_class_the_numbers_decide():
    scores = torch.rand(4, 2, 8, 8) + torch.tensor([5.0, 0])[:, None, None]
    result = one(lambda x: 2 * x, scores, "eager", task="segmentation", reference=nn.Identity())
    assert (result.status, result.metric.value) == ("differs", 1)


def with_mask(folder, mask, processor):
    blocks(*mask.shape).save(folder / "a.png")
    Image.fromarray(mask.astype(np.uint8)).save(folder / "mask.png")
    model = wb.load(nn.Identity())
    model.processor, model.preprocess = processor, lambda x: processor(x, return_tensors="pt")["pixel_values"][0]
    [(_, [read])] = wb.inputs.dataset(table(folder / "data.csv", image=["a.png"], mask=["mask.png"]), model)
    return read.numpy()


def test_a_mask_is_cropped_with_its_picture_or_refused(tmp_path):
    mask, sizes = np.arange(64)[None].repeat(32, 0), {"size": {"shortest_edge": 32}, "crop_size": 32}
    assert (with_mask(tmp_path, mask, transformers.MobileNetV2ImageProcessor(**sizes)) == mask[:, 16:48]).all()
    with pytest.raises(wb.WorkbenchError, match="cannot crop their masks"):
        with_mask(tmp_path, mask, transformers.CLIPImageProcessor(**sizes))


def test_a_processor_that_drops_the_background_class_renumbers_the_masks(tmp_path):
    processor = transformers.SegformerImageProcessor(size={"height": 8, "width": 8}, do_reduce_labels=True)
    mask = np.array([[0, 1, 2, 3, 4, 5, 6, 255]] * 8)
    assert with_mask(tmp_path, mask, processor)[0].tolist() == [255, 0, 1, 2, 3, 4, 5, 255]


def queries(logits):
    """Finds the n-th query's box in the n-th quarter of every picture."""
    centred = torch.tensor([[0.125 + 0.25 * n, 0.5, 0.25, 0.5] for n in range(len(logits))])
    return wb.load(lambda x: {"logits": logits.repeat(len(x), 1, 1), "pred_boxes": centred.repeat(len(x), 1, 1)})


def coco_file(folder, categories):
    """The n-th category fills the n-th quarter of the picture."""
    blocks(32, 32).save(folder / "a.png")
    content = {
        "images": [{"id": 0, "file_name": "a.png", "width": 32, "height": 32}],
        "categories": [{"id": number, "name": name} for number, name in categories.items()],
        "annotations": [{"image_id": 0, "bbox": [8 * n, 8, 8, 16], "category_id": x} for n, x in enumerate(categories)],
    }
    (folder / "instances.json").write_text(json.dumps(content))
    return folder / "instances.json"


@pytest.mark.parametrize("names", [["person", "bicycle", "car", "motorbike"], []], ids=["one spelt otherwise", "none"])
def test_classes_that_count_from_zero_suit_cocos_ids(names, tmp_path):
    model = queries(12 * torch.eye(4) - 8)
    model.class_names = names
    data = coco_file(tmp_path, {1: "person", 2: "bicycle", 3: "car", 4: "motorcycle"})
    assert one(model, data, "eager", task="detection").metrics["map"].reference == pytest.approx(1)


def test_the_classes_in_rows_of_boxes_count_from_zero(tmp_path):
    rows = torch.tensor([[[0.0, 8, 8, 24, 0.9, 0], [8, 8, 16, 24, 0.8, 1]]])
    result = one(lambda x: rows, coco_file(tmp_path, {1: "person", 3: "car"}), "eager", task="detection")
    assert result.metrics["map"].reference == pytest.approx(1)


def test_a_category_that_neither_its_name_nor_its_number_places_is_refused(tmp_path):
    model = queries(torch.eye(4))
    model.class_names = ["person", "bicycle", "car", "motorbike"]
    with pytest.raises(wb.WorkbenchError, match="category 'motorcycle'"):
        wb.inputs.dataset(coco_file(tmp_path, {1: "person", 2: "motorcycle"}), model)


def test_the_models_processor_reads_its_boxes(tmp_path):
    """Most queries choose the last class here, which would otherwise be taken for "no object"."""
    model = queries(torch.tensor([[4.0, -8], [-8, 4], [-8, -7], [-8, -7]]))
    model.processor = transformers.RTDetrImageProcessor()
    result = one(model, coco_file(tmp_path, {0: "cat", 1: "dog"}), "eager", task="detection")
    assert result.metrics["map"].reference == pytest.approx(1)


@pytest.mark.parametrize(("family", "classes"), [("Detr", 4), ("RTDetr", 5)])
def test_queries_without_a_processor_give_the_boxes_that_transformers_gives(family, classes):
    outputs = {"logits": torch.randn(1, 20, 5), "pred_boxes": torch.rand(1, 20, 4)}
    processor = getattr(transformers, f"{family}ImageProcessor")()
    [want] = processor.post_process_object_detection(SimpleNamespace(**outputs), threshold=0)
    [got] = boxes.layout_of([outputs], None, classes).read(outputs, [(1, 1)])
    order = want["scores"].argsort(descending=True)
    np.testing.assert_allclose(got.corners, want["boxes"][order], atol=1e-6)
    assert got.classes.tolist() == want["labels"][order].tolist()


@pytest.mark.parametrize("unit", [1, 640], ids=["pixels", "shares"])
def test_a_detector_may_give_a_row_for_each_box(unit):
    rows = torch.zeros(2, 300, 6)
    rows[:, :10] = torch.tensor([[60.0 * n, 100, 60 * n + 50, 200, 0.95 - n / 50, 0] for n in range(10)])
    rows[..., :4] /= unit
    faulty = rows.clone()
    faulty[:, 4:9, [0, 2]] -= 30 / unit
    result = one(lambda x: faulty, PICTURES, "eager", task="detection", reference=lambda x: rows)
    assert (result.status, result.metric.value) == ("differs", pytest.approx(5 / 15))


@pytest.mark.parametrize(
    "outputs",
    [
        {"0": torch.rand(1, 500, 85)},
        {"0": torch.cat([640 * torch.rand(1, 500, 4), torch.rand(1, 500, 81)], 2)},
        {"0": torch.cat([640 * torch.rand(1, 4, 500), torch.randn(1, 80, 500)], 1)},
        {"boxes": torch.tensor([[50.0, 50, 10, 10]]), "scores": torch.ones(1), "labels": torch.tensor([0])},
        {"logits": torch.randn(1, 9, 3), "pred_boxes": 640 * torch.rand(1, 9, 4)},
    ],
    ids=["a row for each anchor", "the same in pixels", "logits for scores", "centres for corners", "pixel queries"],
)
def test_boxes_in_an_unknown_layout_are_not_misread(outputs):
    assert boxes.layout_of([outputs], None, 0) is None

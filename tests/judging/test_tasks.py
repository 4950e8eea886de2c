"""Each task, judged between a model and a changed copy of it."""

import pytest
import torch
from models import Then, mlp, one
from torch import nn

import workbench as wb

CORNERS = torch.tensor([[4.0, 4, 20, 20], [30, 8, 60, 30], [10, 40, 40, 60], [50, 50, 60, 60]])
SCORES, CLASSES = torch.tensor([0.9, 0.8, 0.7, 0.1]), torch.tensor([0, 1, 2, 1])
PICTURES = torch.zeros(2, 3, 64, 64)
CHANGES = {
    "reordered": (lambda *parts: [x.flip(0) for x in parts], "agrees"),
    "a doubtful box moved": (lambda box, score, kind: (box - 20 * (score < 0.2)[:, None], score, kind), "agrees"),
    "moved": (lambda box, score, kind: (box + 6 * (kind == 0)[:, None], score, kind), "differs"),
    "vanished": (lambda box, score, kind: (box, score * (kind != 0), kind), "differs"),
    "appeared": (lambda box, score, kind: (box, score.clamp(min=0.7), kind), "differs"),
    "NaN": (lambda box, score, kind: (box * torch.nan, score, kind), "differs"),
}


def detector(layout, change=lambda *parts: parts):
    corners, scores, classes = change(CORNERS, SCORES, CLASSES)
    centred = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)
    chances = nn.functional.one_hot(classes, 3) * scores[:, None]
    logits = torch.cat([chances, 1 - scores[:, None]], 1).add(1e-9).log()
    nothing = torch.tensor([[-20.0, -20, -20, 0]]).repeat(8, 1)
    outputs = {
        "torchvision": [{"boxes": corners, "labels": classes, "scores": scores}] * 2,
        "detr": {
            "logits": torch.cat([logits, nothing]).repeat(2, 1, 1),
            "pred_boxes": torch.cat([centred / 64, torch.rand(8, 4)]).repeat(2, 1, 1),
        },
        "one-stage": torch.cat([centred, chances], 1).repeat(5, 1).T.repeat(2, 1, 1),
    }[layout]
    return lambda pictures: outputs


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layout", ["torchvision", "detr", "one-stage"])
def test_boxes_may_change_order_but_not_move_or_vanish(layout, change):
    change, status = CHANGES[change]
    result = one(detector(layout, change), PICTURES, "eager", task="detection", reference=detector(layout))
    assert (result.status, result.metric.name) == (status, "matched_boxes")
    assert len(result.changed()) == 2 * (status == "differs")


@pytest.mark.parametrize("layout", ["torchvision", "detr", "one-stage"])
def test_map_decides_where_there_are_labels(layout):
    data = [(PICTURES, [{"boxes": CORNERS[:3], "labels": CLASSES[:3]}] * 2)] * 2
    result = one(detector(layout, CHANGES["vanished"][0]), data, "eager", task="detection", reference=detector(layout))
    metric = result.metrics["map"]
    assert (metric.reference, metric.value) == pytest.approx((1, 2 / 3)) and result.metric is metric
    assert result.status == "differs" and result.class_losses[0]["name"] == "0"


def test_a_detector_that_finds_nothing_proves_nothing():
    doubtful = detector("detr", lambda box, score, kind: (box, score / 10, kind))
    assert one(doubtful, PICTURES, "eager", task="detection", reference=doubtful).status == "unchecked"


def test_a_torchvision_detector_is_exported_by_tracing():
    from torchvision.models.detection import FasterRCNN, rpn

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    settings = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 20, "rpn_anchor_generator": anchors}
    model = FasterRCNN(backbone, 2, **settings).eval()
    model.roi_heads.box_predictor.cls_score.bias.data[1] += 2
    result = one(model, wb.inputs.dataset([([torch.rand(3, 64, 64)],) for _ in range(3)]), task="detection")
    assert result.status == "agrees" and result.metric.value == 1, result
    assert any("dynamo=False" in note for note in result.notes)


def test_miou_equals_a_count_by_hand_and_ignores_unlabelled_pixels():
    truth = torch.tensor([[[0, 0, 1, 1], [0, 0, 1, 255]]])
    scores = nn.functional.one_hot(torch.tensor([[[0, 0, 1, 1], [0, 1, 1, 0]]])).movedim(-1, 1).float()
    result = one(
        lambda x: {"out": x.flip(-1)}, [(scores, truth)], "eager", task="segmentation", reference=nn.Identity()
    )
    assert result.metric.reference == pytest.approx((3 / 4 + 3 / 4) / 2)
    assert result.metric.value == pytest.approx((1 / 6 + 1 / 6) / 2) and result.status == "differs"


@pytest.mark.parametrize(("items", "metric"), [(8, "cosine"), (100, "recall_at_10")])
def test_embeddings_are_judged_by_their_neighbours(items, metric):
    model, x = mlp(), torch.randn(items, 16)
    scaled = one(Then(model, lambda y: 3 * y), x, "eager", task="embedding", reference=model)
    assert scaled.status == "agrees" and scaled.metric.name == metric and scaled.metric.value == pytest.approx(1)
    mixed_up = one(Then(model, lambda y: y.roll(1, 0)), x, "eager", task="embedding", reference=model)
    assert mixed_up.status == "differs"


def test_embeddings_that_keep_their_neighbours_but_point_elsewhere_differ():
    model = mlp()
    result = one(Then(model, lambda y: y.flip(1)), torch.randn(100, 16), "eager", task="embedding", reference=model)
    assert result.metric.value == 1 and result.status == "differs" and "cannot share an index" in result.reason


def test_one_logit_is_two_classes():
    x = torch.linspace(-2, 2, 40)[:, None]
    result = one(lambda x: x - 1, [(x, (x > 0).long())], "eager", task="classification", reference=nn.Identity())
    assert (result.metric.reference, result.metric.value) == (1, 0.75)


def test_your_own_function_is_the_metric_even_below_zero():
    def closeness(outputs, labels):
        return -(outputs - labels).abs().mean(1)

    x = torch.randn(20, 4)
    settings = {"task": closeness, "reference": nn.Identity(), "max_drop": 0.1}
    worse, better = (one(lambda x: x + shift, [(x, x - 1)], "eager", **settings) for shift in (0.5, -0.5))  # noqa: B023
    assert worse.metrics["closeness"].drop == pytest.approx(0.5) and worse.status == "differs"
    assert better.metrics["closeness"].drop == pytest.approx(-0.5) and better.status == "agrees"
    with pytest.raises(wb.WorkbenchError, match="a score for each of the 20 items"):
        one(nn.Identity(), [(x, x)], "eager", task=lambda outputs, labels: outputs.mean())


def test_padded_positions_are_left_out_of_every_figure():
    def tokens(junk):
        return lambda x, attention_mask: torch.where(attention_mask[..., None] > 0, x, junk)

    inputs = {"x": torch.randn(2, 4, 8), "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])}
    result = one(tokens(50.0), inputs, "eager", reference=tokens(1.0))
    assert result.status == "agrees" and result.max_error == 0


def test_outputs_chooses_what_is_judged():
    x, settings = torch.randn(4, 8), {"reference": lambda x: {"logits": x, "hidden": x}}

    def changed(x):
        return {"logits": x, "hidden": -x}

    assert one(changed, x, "eager", outputs="logits", **settings).status == "agrees"
    assert one(changed, x, "eager", outputs=["logits", "hidden"], **settings).status == "differs"
    with pytest.raises(wb.WorkbenchError, match="Unknown output 'logit'"):
        one(changed, x, "eager", outputs="logit", **settings)

import pytest
import torch
from models import one
from torch import nn
from torch.utils.data import DataLoader

import workbench as wb

GPTQ = wb.Recipe("int4_weights", method="gptq")


@pytest.fixture(params=["module", "onnx"])
def model(request, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    if request.param == "module":
        return module
    return wb.build(module, torch.randn(32, 64), "onnxruntime", device="cpu").save(tmp_path / "model.onnx")


def correlated(count):
    return DataLoader(torch.randn(count, 64).cumsum(1), 32)


def test_gptq_is_fitted_to_a_part_of_a_dataset_and_judged_on_the_rest(model):
    choices = {"backends": "onnxruntime", "precisions": ["int4_weights", GPTQ], "timing": False, "device": "cpu"}
    nearest, fitted = wb.compare(model, correlated(640), **choices)
    assert fitted.status == "agrees" and fitted.sqnr_db > nearest.sqnr_db + 3, (nearest, fitted)
    assert "calibration" in [note.code for note in fitted.notes]


def test_the_dataset_that_it_was_fitted_to_is_no_evidence(model):
    data = correlated(128)
    assert one(model, data, "onnxruntime", GPTQ, calibration=data).code == "not_held_out"

"""Files that a release wrote. They are never made anew. Format 1 reports are in test_report.py."""

import json

import pytest
from models import ROOT

import workbench as wb

STORED = ROOT / "tests/stored"


def holds(new, old):
    """A later format may add fields."""
    if isinstance(old, dict):
        return all(name in new and holds(new[name], x) for name, x in old.items() if name != "version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("name", ["report_v2_task", "report_v2_decoding", "report_v3_gate", "tuning_v1", "profile_v1"])
def test_a_stored_file_opens_whole_and_draws(name, tmp_path):
    opened = wb.load_report(path := STORED / f"{name}.json")
    assert holds(json.loads(opened.save(tmp_path / "again.json").read_bytes()), json.loads(path.read_bytes()))
    assert opened.model in str(opened) and opened.plot().data


def test_a_stored_decoder_writes_what_its_model_wrote():
    assert wb.load_engine(STORED / "decoder_v1.onnx", device="cpu").generate([[5, 9, 3]], 4) == ["3 3 5 14"]


def test_a_stored_recipe_is_the_one_that_was_saved():
    layers = {"*.v_proj": "int8_weights", "head": "fp32"}
    recipe = wb.load_recipe(STORED / "recipe_v1.json")
    assert recipe == wb.Recipe("int4_weights", layers, "gptq") and recipe.name == "int4_weights+gptq+7f364d"

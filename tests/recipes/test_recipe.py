"""A recipe is plain data that works wherever a precision's name does."""

import pickle

import pytest
import torch
from models import mlp

import workbench as wb

MIXED = wb.Recipe("int4_weights", layers={"*.v_proj": "int8_weights", "head": "fp32"}, method="gptq")


def test_it_is_the_same_after_saving_and_in_any_order(tmp_path):
    assert wb.load_recipe(MIXED.save(tmp_path / "recipe.json")) == MIXED == pickle.loads(pickle.dumps(MIXED))
    turned = wb.Recipe("int4_weights", dict(reversed(MIXED.layers.items())), "gptq")
    assert (turned, hash(turned), turned.name) == (MIXED, hash(MIXED), MIXED.name)


def test_a_recipe_of_a_later_version_is_refused(tmp_path):
    path = MIXED.save(tmp_path / "recipe.json")
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(wb.WorkbenchError, match="version"):
        wb.load_recipe(path)


def test_a_pattern_that_is_overridden_for_one_name_of_a_layer_counts_for_none():
    recipe = wb.Recipe("fp32", {"block": "int8_weights", "block.conv": "int4_weights", "table": "int8_weights"})
    assert recipe.choice_for("block.conv", "block.norm", "node_conv") == "int4_weights"
    assert recipe.choice_for("block.conv", "table") == "int8_weights"


def test_the_most_specific_name_or_pattern_counts():
    recipe = wb.Recipe("int4_weights", {"*": "fp32", "blocks": "int8_weights", "blocks.*.mlp": "int4_weights"})
    names = ["head", "blocks.0.attention", "blocks.0.mlp.up", "blocks_extra"]
    assert [recipe.choice_for(name) for name in names] == ["fp32", "int8_weights", "int4_weights", "fp32"]


def test_lower_layers_in_an_fp32_model_bring_their_own_limits():
    assert wb.Recipe("fp32", {"0": "int8_weights"}) == wb.Recipe("int8_weights", {"*": "fp32", "0": "int8_weights"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("int3",), "Unknown precision"),
        (("fp16", {"0": "int4_weights"}), "cannot put '0' in int4_weights"),
        (("int4_weights", ["0"]), "layers maps names"),
        (("int4_weights", {}, "awq"), "Unknown method"),
        (("fp16", {}, "gptq"), "not for fp16"),
    ],
)
def test_a_bad_recipe_is_an_error(arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Recipe(*arguments)


@pytest.mark.parametrize("backend", ["eager", "onnxruntime"])
def test_recipes_of_one_precision_are_results_of_their_own_and_survive_a_report(backend, tmp_path):
    recipe = wb.Recipe("int8", {"2": "fp32"})
    report = wb.compare(
        mlp(), torch.randn(8, 16), backends=backend, precisions=["int8", recipe], timing=False, device="cpu"
    )
    plain, mixed = report[backend, "int8"], report[backend, recipe]
    assert (mixed.precision, mixed.recipe, mixed.kept_in_fp32) == ("int8", recipe, ["2"])
    assert (plain.ran_as.quantised_share, mixed.ran_as.quantised_share) == (1, 0.5)
    assert wb.load_report(report.save(tmp_path / "report.json")) == report

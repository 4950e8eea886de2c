import pytest
import torch
from language import llama, prompts, t5
from models import mlp, one

import workbench as wb
from workbench.backends.building import decoding_plan
from workbench.backends.decoding.decoding_step import step_plans
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.inputs.prompting import calibration
from workbench.loaders import load

GPTQ = wb.Recipe("int4_weights", method="gptq")


def test_a_decoding_step_gets_the_fit_of_the_model_that_it_wraps():
    model = load(llama())
    batches = calibration.part_of(prompts(model.source))
    recipe = GPTQ.with_layers({"*.v_proj": "int8_weights"})
    plan = decoding_plan(model, recipe, "cpu", calibration=batches)
    whole, step = rounded_weights(plan), rounded_weights(step_plans(plan)[0])
    nearest = rounded_weights(plan.at("int4_weights"))
    named = {layer.name: layer for layer in step.formats}
    assert whole.formats == step.formats and step.formats[named["model.layers.0.self_attn.v_proj"]].bits == 8
    layer = named["model.layers.0.mlp.up_proj"]
    assert torch.equal(whole.of(layer).codes, step.of(layer).codes)
    assert not torch.equal(step.of(layer).codes, nearest.of(layer).codes)


def test_long_texts_are_cut_and_padding_is_masked():
    given = prompts(llama())
    context = given.reader.generation.context
    batches = calibration.read_batches([[5] * (context + 3), [7, 8]], given.reader)
    assert sum(int(batch["attention_mask"].sum()) for batch in batches) == context + 5
    assert max(batch["input_ids"].shape[1] for batch in batches) <= context
    again = calibration.read_batches(batches, given.reader)
    torch.testing.assert_close(again, batches)


def test_a_fitted_build_is_judged_only_on_other_prompts():
    model = llama()
    given = prompts(model)
    held_out = one(model, given, "eager", GPTQ, max_kl=10)
    assert held_out.status == "agrees" and "judged on the other 1" in " ".join(held_out.notes), held_out
    assert one(model, given, "eager", GPTQ, max_kl=10, calibration=given).code == "not_held_out"


def test_what_cannot_be_fitted_is_refused():
    model = t5()
    with pytest.raises(wb.WorkbenchError, match="after an encoder"):
        wb.build(model, prompts(model), "eager", GPTQ, device="cpu")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_name_of_no_layer_is_refused(precision):
    with pytest.raises(wb.WorkbenchError, match="'haed', which is no layer"):
        wb.build(mlp(), torch.randn(4, 16), "eager", wb.Recipe(precision, {"haed": "fp32"}), device="cpu")

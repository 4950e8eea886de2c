"""A language model's ONNX file with past keys and values, as optimum writes it."""

import subprocess
import sys
import warnings

import language
import onnx
import pytest
import torch
import transformers as tf
from onnx import helper
from torch import nn

import workbench as wb

PAST = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]


class WithPast(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        given, cache = dict(zip(self.names, tensors, strict=True)), tf.DynamicCache()
        for layer in range(2):
            cache.update(given.pop(PAST[2 * layer]), given.pop(PAST[2 * layer + 1]), layer)
        logits = self.model(**given, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def exported(model, path, *, positions=True):
    model.set_attn_implementation("eager")
    heads = getattr(model.config, "num_key_value_heads", 4)
    example = {"input_ids": torch.ones(2, 5).long(), "attention_mask": torch.ones(2, 8).long()}
    example |= {"position_ids": torch.arange(3, 8).repeat(2, 1)} if positions else {}
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in example}
    axes["attention_mask"][1] = "past_sequence_length + sequence_length"
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in PAST}
    example |= {name: torch.randn(2, heads, 3, 16) for name in PAST}
    names = {"input_names": list(example), "output_names": ["logits", *(f"present{name[15:]}" for name in PAST)]}
    with warnings.catch_warnings(action="ignore"):
        module = WithPast(model, list(example)).eval()
        torch.onnx.export(module, tuple(example.values()), path, dynamo=False, dynamic_axes=axes, **names)
    return path


def merged(file, path):
    """The branch for a prompt ignores the past that it is given, as in optimum's merged files."""
    model = onnx.load(file)
    graph, branches = model.graph, {}
    for side in ("then", "else"):
        branch = onnx.compose.add_prefix_graph(graph, f"{side}_", rename_inputs=False, rename_initializers=False)
        del branch.input[:], branch.initializer[:]
        branches[f"{side}_branch"] = branch
    for node in branches["else_branch"].node:
        node.input[:] = [f"no_{name}" if name in PAST else name for name in node.input]
    empty = [helper.make_node("Slice", [name, "zero", "zero", "two"], [f"no_{name}"]) for name in PAST]
    choice = helper.make_node("If", ["use_cache_branch"], [x.name for x in graph.output], **branches)
    del graph.node[:]
    graph.node.extend([*empty, choice])
    graph.initializer.extend(helper.make_tensor(name, 7, [1], [value]) for name, value in (("zero", 0), ("two", 2)))
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    torch.manual_seed(0)
    model = language.gpt2()
    return model, exported(model, tmp_path_factory.mktemp("decoder") / "decoder.onnx")


def judge(file, inputs=None, backend="onnxruntime", precision="fp32", **settings):
    [result] = wb.compare(file, inputs, backends=backend, precisions=precision, device="cpu", timing=False, **settings)
    return result


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_it_meets_its_original_on_prompts(decoder, backend):
    model, file = decoder
    result = judge(file, language.prompts(model), backend, reference=model)
    assert result.status == "agrees" and result.texts == language.greedy(model), result


def test_it_meets_its_original_on_one_step_and_runs_on_random_inputs(decoder):
    model, file = decoder
    first = wb.load(file).past.first_call(torch.tensor([[5, 6, 7]]))
    assert judge(file, first, reference=model).status == "agrees"
    assert judge(file).status == judge(file, reference=model).status == "agrees"
    torch.manual_seed(1)
    assert judge(file, first, reference=language.gpt2()).status == "differs"


def test_a_merged_file_decodes_is_timed_and_is_bundled(decoder, tmp_path):
    model, file = decoder[0], merged(decoder[1], tmp_path / "merged.onnx")
    [result] = wb.compare(file, language.prompts(model), backends="onnxruntime", reference=model, device="cpu")
    assert result.status == "agrees" and result.tokens_per_s and result.texts == language.greedy(model), result
    assert judge(file, reference=model).status == "agrees"
    engine = wb.build(file, language.prompts(model), "onnxruntime", device="cpu")
    bundle = engine.save_bundle(tmp_path / "bundle", reference=model)
    assert subprocess.run([sys.executable, bundle / "check.py"], capture_output=True).returncode == 0
    assert wb.load_engine(bundle / "model.onnx", device="cpu").generate(language.IDS, 12) == language.greedy(model)


@pytest.mark.parametrize(("make", "code"), [(language.gpt2, "padding_fault"), (language.llama, "")])
def test_without_position_ids_it_differs_on_a_padded_batch_if_its_original_needs_them(tmp_path, make, code):
    file = exported(model := make(), tmp_path / "decoder.onnx", positions=False)
    assert judge(file, language.prompts(model, batch_size=1), reference=model).status == "agrees"
    result = judge(file, language.prompts(model), reference=model)
    assert (result.status, result.code) == ("differs" if code else "agrees", code), result
    if code:
        why = wb.explain(file, language.prompts(model), "onnxruntime", reference=model, device="cpu")
        assert why.cause == "padding fault" and "position_ids" in why.remedy, why


def test_it_takes_texts_with_the_tokenizer_beside_it_and_can_be_quantised(tmp_path):
    model = wb.load(language.saved_llama(tmp_path)).source
    (tmp_path / "onnx").mkdir()
    file = exported(model, tmp_path / "onnx/model.onnx")
    assert judge(file, ["w5 w6 w7"], reference=tmp_path).status == "agrees"
    result = judge(file, wb.inputs.prompts(["w5 w6 w7"], file, new_tokens=8), precision="int8_weights")
    assert result.status == "agrees" and result.ran_as.dtype == "int8" and result.texts[0].startswith("w"), result


def test_explain_finds_a_wrong_weight_from_prompts(decoder, tmp_path):
    model, proto = decoder[0], onnx.load(decoder[1])
    [weight] = [x for x in proto.graph.initializer if x.name.endswith("h.1.mlp.c_fc.weight")]
    weight.CopyFrom(onnx.numpy_helper.from_array(3 * onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(proto, tmp_path / "wrong.onnx")
    why = wb.explain(tmp_path / "wrong.onnx", language.prompts(model), "onnxruntime", reference=model, device="cpu")
    assert (why.result.status, why.cause) == ("differs", "different weights") and "h.1.mlp" in why.culprit, why

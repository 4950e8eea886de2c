"""The shortcuts of the ONNX export must give the graph that torch's exporter gives without them."""

import ast
import contextlib
from collections import Counter

import language
import onnx
import pytest
import torch
import transformers as tf
from torch import nn

import workbench as wb
from workbench.backends.onnx_conversion import exporter_shortcuts
from workbench.backends.torch_conversion import repeated_calls


class Block(nn.Module):
    """Its calls look alike, but differ in a constant, a type or the order of their operands."""

    def __init__(self, scale):
        super().__init__()
        self.layer, self.scale = nn.Linear(8, 8), scale

    def forward(self, x, counts):
        a, b = self.layer(x).chunk(2, -1)
        mixed = torch.cat([(a - b) * (b - b.tanh()), (a * a).transpose(0, 1).contiguous().transpose(0, 1)], -1)
        steps = (counts * self.scale).to(x.dtype) + counts / 2 + torch.tensor(0.5)
        return (mixed.reshape(-1, 4).softmax(-1).reshape(x.shape) + steps.sin()).tanh()


class Stack(nn.Module):
    def __init__(self, last=None):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(map(Block, [1, 1.0, 2, 2.5, 1, 1])), last or nn.Identity()

    def forward(self, x, counts):
        for block in self.blocks:
            x = block(x, counts)
        return self.last(x)


def stack_inputs(rows):
    return torch.randn(rows, 8), torch.randint(9, (rows, 8))


def stack(last=None):
    return Stack(last).eval(), stack_inputs(3), {"more_inputs": [stack_inputs(5)]}


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    calls = [{"input_ids": torch.randint(50, x), "attention_mask": torch.ones(x).long()} for x in ((2, 5), (3, 7))]
    return tf.BertModel(tf.BertConfig(vocab_size=50, **sizes)).eval(), calls[0], {"more_inputs": calls[1:]}


def decoder():
    model = language.llama(num_hidden_layers=4)
    return model, language.prompts(model), {}


@pytest.fixture
def shortcuts_taken(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    taken, decomposed = [], repeated_calls.decomposed

    def watched(*arguments):
        taken.append(decomposed(*arguments))
        return taken[-1]

    monkeypatch.setattr(repeated_calls, "decomposed", watched)
    return taken


def described(path):
    """Count the nodes by all that is known of them, except for the numbers in their names."""
    graph, found = onnx.load(path).graph, Counter()
    weights = {x.name for x in graph.initializer if x.name.startswith("model.")}
    for node in graph.node:
        metadata = {x.key.removeprefix("pkg.torch.onnx."): x.value for x in node.metadata_props}
        modules = tuple(ast.literal_eval(metadata.get("name_scopes", "[]"))[:-1])
        origin = modules, metadata.get("class_hierarchy"), metadata.get("stack_trace")
        found[node.op_type, str(node.attribute), tuple(x for x in node.input if x in weights), origin] += 1
    return found


@pytest.mark.parametrize("case", [stack, *(pytest.param(x, marks=pytest.mark.slow) for x in (bert, decoder))])
def test_the_shortcuts_change_no_node_and_no_output(case, shortcuts_taken, monkeypatch, tmp_path):
    model, inputs, settings = case()
    short = wb.build(model, inputs, "onnxruntime", device="cpu", **settings)
    assert len(shortcuts_taken) == 1
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "another cache"))
    for name in ("tracing_each_call_once", "trying_only_rules_that_can_match"):
        monkeypatch.setattr(exporter_shortcuts, name, lambda *_: contextlib.nullcontext())
    long = wb.build(model, inputs, "onnxruntime", device="cpu", **settings)
    assert len(shortcuts_taken) == 1
    assert described(short.save(tmp_path / "short.onnx")) == described(long.save(tmp_path / "long.onnx"))
    if case is stack:
        call = stack_inputs(7)
        assert torch.equal(short(*call), long(*call))
        torch.testing.assert_close(short(*call), model(*call))


class ChangesAView(nn.Module):
    def forward(self, x):
        x[:, :4].mul_(2)
        return x


class KeepsPositives(nn.Module):
    def forward(self, x):
        return x[x > 0.5]


@pytest.mark.parametrize("last", [ChangesAView(), KeepsPositives()], ids=lambda x: type(x).__name__)
def test_a_model_whose_calls_depend_on_each_other_is_traced_whole(last, shortcuts_taken):
    model, inputs, _ = stack(last)
    torch.testing.assert_close(wb.build(model, inputs, "onnxruntime", device="cpu")(*inputs), model(*inputs))
    assert not shortcuts_taken


def test_a_batch_norm_in_training_is_traced_whole():
    program = torch.export.export(nn.BatchNorm1d(8), (torch.randn(3, 8),))
    for counter in program.graph.find_nodes(op="call_function", target=torch.ops.aten.add_.Tensor):
        program.graph.erase_node(counter)
    with pytest.raises(repeated_calls.NeedsWholeTrace, match="batch_norm"):
        repeated_calls.decomposed(program, {}, lambda _: None)

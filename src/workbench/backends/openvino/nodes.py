"""The steps of an OpenVINO file, on one input, are its nodes."""

import os
from typing import Any

import torch

from workbench.backends.graph import Graph, Step, Values
from workbench.backends.openvino.ir_file import OpenVinoModel
from workbench.core import trees
from workbench.inputs.arguments import Sample


def _key(port: Any) -> str:
    return f"{port.get_node().get_friendly_name()}:{port.get_index()}"


def _stored(node: Any) -> list[torch.Tensor]:
    """Return a constant's value, if it is in a type that NumPy has."""
    plain = node.get_element_type().get_type_name() in ("f64", "f32", "f16", "i8", "u8")
    return [torch.tensor(node.get_data())] if plain else []


class OpenVinoGraph(Graph):
    def __init__(self, runtime: Any, model: OpenVinoModel, sample: Sample) -> None:
        self._ov, self._file = runtime, model.without_links()
        self._core = self._ov.Core()
        self._model = self._core.read_model(os.fspath(self._file.path))
        self._compiled: tuple[Any, Any] = None, None  # the last one, with what it takes and gives
        self.steps, constants = [], dict[str, list[torch.Tensor]]()
        for node in self._model.get_ordered_ops():
            kind, keys = node.get_type_name(), list(map(_key, node.outputs()))
            reads = list(map(_key, node.input_values()))
            weights = _stored(node) if kind == "Constant" else [x for key in reads for x in constants.get(key, ())]
            if kind != "Parameter" and constants.keys() >= set(reads):
                constants |= dict.fromkeys(keys, weights)
            elif kind not in ("Parameter", "Result"):
                reads = [key for key in reads if key not in constants]
                self.steps.append(Step(node.get_friendly_name(), kind, keys, "", reads, weights))
        given, ports = trees.tensors(sample.inputs), self._model.inputs
        named = len(ports) != len(given)  # it drops inputs that nothing reads
        paths = [next(iter(port.get_names() & given.keys())) for port in ports] if named else list(given)
        self.inputs = dict(zip(paths, map(_key, ports), strict=True))
        self.values = [{key: given[path].contiguous() for path, key in self.inputs.items()}]
        self.values = [self.rerun({})[0]]

    def rerun(self, given: Values, steps: list[Step] | None = None) -> tuple[Values, Any]:
        feeds = {key: self.values[0][key] for key in self.inputs.values()}
        feeds |= {key: x.to(self.values[0][key].dtype).contiguous() for key, x in given.items()}
        wanted = [key for step in steps or self.steps for key in step.keys if key not in feeds]
        if self._compiled[0] != (list(feeds), wanted):
            self._compiled = (list(feeds), wanted), self._compile(feeds, wanted)
        arrays = self._compiled[1]([x.numpy() for x in feeds.values()]).to_tuple() if wanted else ()
        values = self.values[0] | feeds | dict(zip(wanted, map(trees.as_tensor, arrays), strict=True))
        outputs = [values[_key(result.input_value(0))] for result in self._model.get_results()]
        if signature := self._file.signature:
            return values, signature.unflatten(outputs)
        return values, outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _compile(self, feeds: Values, wanted: list[str]) -> Any:
        model, parameters = self._model.clone(), []
        ports = {_key(port): port for node in model.get_ordered_ops() for port in node.outputs()}
        for key, value in feeds.items():
            parameters.append(self._ov.op.Parameter(ports[key].get_element_type(), self._ov.Shape(value.shape)))
            for reader in ports[key].get_target_inputs():
                reader.replace_source_output(parameters[-1].output(0))
        piece = self._ov.Model([ports[key] for key in wanted], parameters)
        return wanted and self._core.compile_model(piece, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

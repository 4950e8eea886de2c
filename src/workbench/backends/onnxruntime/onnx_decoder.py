"""Decoding in ONNX Runtime, with each cache tensor bound as both an input and an output."""

from typing import Any

import torch

from workbench.backends.decoding.decoder import ExportedDecoder
from workbench.backends.decoding.decoding_step import Tensors
from workbench.core import trees
from workbench.loaders.onnx_file import ONNX_TYPES


def pointer(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Describe a tensor in the form that an I/O binding takes."""
    address = tensor.data_ptr() or 256  # an empty tensor has none, and binding needs one
    return tensor.device.type, tensor.device.index or 0, ONNX_TYPES[tensor.dtype], tuple(tensor.shape), address


class OnnxDecoder(ExportedDecoder):
    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        super().start(mask, memory)
        self._bound: tuple[Any, int] | None = None  # the shape of the ids, and `keep`

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        engine: Any = self._parts[0]
        if self._bound != (ids.shape, keep):
            self._bind(engine, self._arguments(ids.clone(), offset, keep))
            self._bound = ids.shape, keep
        self._inputs["input_ids"].copy_(ids)
        self._inputs["offset"].fill_(offset)
        if self.device != "cpu":
            torch.cuda.current_stream(self.device).synchronize()  # ONNX Runtime has a stream of its own
        engine.session.run_with_iobinding(self._binding)
        return self._logits

    def _bind(self, engine: Any, inputs: dict[str, Any]) -> None:
        self._inputs, self._binding = inputs, engine.bind_inputs(engine.session, list(trees.tensors(inputs).values()))
        logits, *present = engine.session.get_outputs()
        shape = len(self.mask), len(inputs["keep"]), logits.shape[-1]
        self._logits = torch.empty(shape, dtype=self.dtype, device=self.device)
        for value, tensor in zip((logits, *present), (self._logits, *self.cache), strict=True):
            self._binding.bind_output(value.name, *pointer(tensor))

"""Run an ONNX graph on calibration data, and report values from inside it."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from workbench.backends.onnx_conversion import onnx_graph
from workbench.backends.torch_conversion import export
from workbench.core import cache, trees
from workbench.core.signature import Inputs
from workbench.loaders.onnx_file import OnnxModel
from workbench.recipes.plan import Plan

Report = Callable[[str, np.ndarray], None]  # a value's name, and what it is for one batch


@contextlib.contextmanager
def watching(
    model: ir.Model, values: list[ir.Value], plan: Plan
) -> Iterator[Callable[[Iterable[Inputs], Report], None]]:
    """Give a function that runs batches through the graph. `plan` is that of the unconverted graph, on the CPU."""
    import onnxruntime

    names, outputs = [str(value.name) for value in values], list(model.graph.outputs)
    with cache.Scratch() as folder:
        model.graph.outputs[:] = values
        path = onnx_graph.write(model, folder / "exposed.onnx")
        model.graph.outputs[:] = outputs
        with export.as_unsupported("ONNX Runtime"):
            session = onnxruntime.InferenceSession(os.fspath(path), providers=["CPUExecutionProvider"])
        signature, wanted = OnnxModel(path).signature, [value.name for value in session.get_inputs()]

        def run(batches: Iterable[Inputs], report: Report) -> None:
            for batch in batches:
                given = trees.tensors(batch if plan.model.kind == "onnx" else plan.placed(batch))
                signature.check({name: given[name] for name in wanted})
                feeds = {name: trees.as_array(given[name].contiguous()) for name in wanted}
                for name, array in zip(names, session.run(names, feeds), strict=True):
                    report(name, array)

        yield run

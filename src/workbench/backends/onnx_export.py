"""The fp32 or half ONNX file of a torch model, with the exporter's usual optimiser."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from workbench import trees
from workbench.backends import export, onnx_graph
from workbench.backends.base import Switch
from workbench.backends.plan import Plan
from workbench.errors import Unsupported, root_cause
from workbench.loaders.onnx_file import OnnxModel, spec_of
from workbench.loaders.torchscript import ScriptModel
from workbench.signature import Signature, Spec

IMPORTS = ("torch.onnx._internal.exporter._compat", "workbench.backends.onnx_export:warm_up")
OPTIMISER = Switch("export_optimiser", "exporter optimiser", "Export with torch.onnx.export(..., optimize=False)")
_OLDEST_OPSET = 7  # that ONNX Runtime implements


def warm_up() -> None:
    """For the fork server: parse the exporter's operator library once, since that is most of a small export."""
    from torch.onnx._internal.exporter import _registration

    library: Any = vars(_registration)["onnxscript_apis"]
    library.get_torchlib_ops = functools.cache(library.get_torchlib_ops)
    _registration.ONNXRegistry.from_torchlib()


def exported(plan: Plan) -> Path:
    if not isinstance(plan.model, OnnxModel):
        return cached_file(plan, "exporting to ONNX", _export)
    if plan.model.opset < _OLDEST_OPSET and plan.inputs:
        return cached_file(plan, "upgrading the opset", _upgrade)
    return plan.model.path


def cached_file(plan: Plan, step: str, make: Callable[[Plan, Path], None], *depends_on: Any) -> Path:
    """One file serves every backend and device, unless the model's code insists on a GPU."""

    def made_on(device: str) -> Path:
        shared = replace(plan, device=device, options={k: on for k, on in plan.options.items() if k == OPTIMISER.name})
        return shared.cached(step, lambda folder: make(shared, folder / "model.onnx"), *depends_on) / "model.onnx"

    try:
        return made_on("cpu")
    except Unsupported as error:
        if plan.device == "cpu" or "cuda" not in str(root_cause(error)).lower():
            raise
    return made_on(plan.device)


def _upgrade(plan: Plan, path: Path) -> None:
    assert isinstance(plan.model, OnnxModel)
    onnx_graph.write(onnx_graph.read(plan.model.path, opset=_OLDEST_OPSET, typed=False), path)


def _export(plan: Plan, path: Path) -> None:
    try:
        signature = _export_program(plan, path)
    except Exception as first:
        if plan.model.kind != "torchscript" or plan.precision != "fp32":
            raise
        try:
            signature = _export_script(plan, path)
        except Unsupported:
            raise first from first.__cause__
    model = onnx.load(path, format="protobuf", load_external_data=False)
    signature.inputs |= {value.name: spec_of(value) for value in model.graph.input if value.name in signature.inputs}
    signature.bounds = {symbol: (0, 2**63 - 1) for symbol in signature.bounds}  # an ONNX file does not keep them
    onnx_graph.set_signature(model, signature)
    path.write_bytes(model.SerializeToString())


def _export_program(plan: Plan, path: Path) -> Signature:
    from onnx_ir.passes.common import NameFixPass

    program, signature = export.program(plan)
    opset = 22 if plan.precision == "bf16" else None  # the first with a bf16 convolution
    with export.declining("The ONNX exporter"):
        optimise = plan.options.get(OPTIMISER.name, True)
        result = torch.onnx.export(program, optimize=optimise, opset_version=opset, verbose=False)
    assert result is not None
    graph, names = result.model.graph, _output_names(signature)
    if len(graph.inputs) != len(signature.specs) or len(graph.outputs) != len(names):
        raise Unsupported("the ONNX exporter changed the number of inputs or outputs")
    if any(x.dtype and x.dtype.is_complex for x in (*signature.specs.values(), *export.output_specs(program))):
        raise Unsupported("the ONNX exporter has no complex inputs or outputs")
    for value, name in (*zip(graph.outputs, names, strict=True), *zip(graph.inputs, signature.specs, strict=True)):
        value.name = name
    NameFixPass()(result.model)
    result.save(path, external_data=True)
    return signature


def _export_script(plan: Plan, path: Path) -> Signature:
    """The older exporter, which keeps a script's branches and loops."""
    assert isinstance(plan.model, ScriptModel)
    signature, example = plan.signature(), plan.placed(plan.example)
    with export.declining("The ONNX exporter"):
        outputs = plan.model.call(plan.model.script(), plan.placed(plan.example))
        signature.outputs = trees.map_leaves(
            lambda _, x: x if x is None else Spec(number=not torch.is_tensor(x)), outputs
        )
        torch.onnx.export(
            plan.model.script(),
            tuple(example.values()),
            path,
            dynamo=False,
            input_names=list(signature.specs),
            output_names=_output_names(signature),
            dynamic_axes={name: axes for name, axes in plan.dynamic.items() if axes},
        )
    return signature


def _output_names(signature: Signature) -> list[str]:
    paths = [path for path, leaf in trees.leaves(signature.outputs).items() if isinstance(leaf, Spec)]
    return [
        path if path[:1].isalpha() and path not in signature.inputs else f"output_{path}".rstrip("_") for path in paths
    ]

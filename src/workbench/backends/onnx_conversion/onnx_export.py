"""The fp32 or half ONNX file of a torch model, with the exporter's usual optimiser."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx_ir.passes.common import NameFixPass
from torch import nn

from workbench.backends.onnx_conversion import exporter_shortcuts, onnx_graph
from workbench.backends.torch_conversion import export
from workbench.backends.torch_conversion.torch_attention import FUSED_ATTENTION
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.core import trees
from workbench.core.codes import Code, Note
from workbench.core.errors import Unsupported
from workbench.core.signature import METADATA_KEY, Signature, Spec
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel, spec_of
from workbench.loaders.python import TorchModel
from workbench.loaders.torchscript import ScriptModel
from workbench.recipes.plan import Plan

OPTIMISER = "export_optimiser"  # the name of its switch
_OLDEST_OPSET = 7  # the oldest that ONNX Runtime implements
_ONLY_NUMBERS = (
    "none of its inputs is a tensor. An export builds numbers in as constants, which leaves the runtime nothing to "
    "compute. Make them tensors with no axes, as in the IR `%a : Long()`"
)


def exported(plan: Plan) -> OnnxModel:
    if _holds_a_torchvision_detector(plan.model):
        traced = "torch.export cannot take torchvision's detectors, so it was traced by the exporter with dynamo=False."
        plan.log.notes.append(Note(traced, Code.TRACED_EXPORT))
        return cached_file(plan, "tracing to ONNX", functools.partial(_export, export_with=_export_trace), plan.example)
    if not isinstance(plan.model, OnnxModel):
        return cached_file(plan, "exporting to ONNX", _export)
    if plan.model.opset < _OLDEST_OPSET and plan.inputs:
        return cached_file(plan, "upgrading the opset", _upgrade)
    return plan.model


def cached_file(plan: Plan, step: str, make: Callable[[Plan, Path], None], *depends_on: Any) -> OnnxModel:
    """One file serves every backend and device, unless the model's code insists on a GPU."""

    def made_on(device: str) -> OnnxModel:
        options = {name: on for name, on in plan.options.items() if name in (OPTIMISER, FUSED_ATTENTION)}
        shared = replace(plan, device=device, options=options)
        built = shared.cached(step, lambda folder: make(shared, folder / "model.onnx"), *depends_on)
        return OnnxModel(built / "model.onnx")

    try:
        return made_on("cpu")
    except Unsupported as error:
        if plan.device == "cpu" or error.code != Code.GPU_ERROR:
            raise
    return made_on(plan.device)


def least_opset(plan: Plan) -> int:
    """Return the oldest opset that will do. Opset 22 is the first with a bf16 convolution."""
    return 22 if plan.target.dtype == torch.bfloat16 else 0


def _upgrade(plan: Plan, path: Path) -> None:
    assert isinstance(plan.model, OnnxModel)
    onnx_graph.write(onnx_graph.read(plan.model, opset=_OLDEST_OPSET, typed=False), path)


def _holds_a_torchvision_detector(model: Model) -> bool:
    """Only torchvision's detectors are traced.

    With another model, a trace would quietly freeze what torch.export refuses.
    """
    parts = model.source.modules() if isinstance(model, TorchModel) and isinstance(model.source, nn.Module) else ()
    return any(type(part).__module__.startswith("torchvision.models.detection.") for part in parts)


def _export_any(plan: Plan, path: Path) -> Signature:
    try:
        return _export_program(plan, path)
    except Exception as first:
        if plan.example and not trees.tensors(plan.example):
            raise Unsupported(_ONLY_NUMBERS) from first
        if not plan.model.is_scripted or plan.target.reduced:
            raise
        try:
            return _export_script(plan, path)
        except Unsupported:
            raise first from first.__cause__


def _export(plan: Plan, path: Path, export_with: Callable[[Plan, Path], Signature] = _export_any) -> None:
    signature = export_with(plan, path)
    model = onnx.load(path, format="protobuf", load_external_data=False)
    signature.inputs |= {value.name: spec_of(value) for value in model.graph.input if value.name in signature.inputs}
    signature.bounds = {symbol: (0, 2**63 - 1) for symbol in signature.bounds}  # an ONNX file does not keep them
    model.metadata_props.add(key=METADATA_KEY, value=signature.to_json())
    path.write_bytes(model.SerializeToString())


@exporter_shortcuts.without_full_collections()
def _export_program(plan: Plan, path: Path) -> Signature:
    program, signature = export.program(plan)
    once = exporter_shortcuts.tracing_each_call_once(program)
    with export.as_unsupported("The ONNX exporter"), once, exporter_shortcuts.trying_only_rules_that_can_match():
        optimise = plan.options.get(OPTIMISER, True)
        result = torch.onnx.export(program, optimize=optimise, opset_version=least_opset(plan) or None, verbose=False)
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
    """Use the older exporter, which keeps a script's branches and loops."""
    assert isinstance(plan.model, ScriptModel)
    signature, example = plan.signature(), plan.placed(plan.example)
    with export.as_unsupported("The ONNX exporter"):
        outputs = plan.model.call(plan.model.script(), plan.placed(plan.example))
        signature.outputs = trees.map_leaves(
            lambda _, x: x if x is None else Spec(number=not torch.is_tensor(x)), outputs
        )
        _older_exporter(plan.model.script(), tuple(example.values()), plan, signature, path)
    if len(onnx.load(path, load_external_data=False).graph.input) > len(signature.specs):
        raise Unsupported("the older ONNX exporter turns numbers into inputs")
    return signature


def _export_trace(plan: Plan, path: Path) -> Signature:
    signature, example = plan.signature(), tuple(trees.tensors(plan.placed(plan.example)).values())
    flat = export.Flat(prepare(plan), plan, signature)
    with export.as_unsupported("The ONNX exporter"), torch.no_grad():
        flat(*example)  # fills in the outputs
        _older_exporter(flat, example, plan, signature, path)
    return signature


def _older_exporter(module: Any, example: tuple[Any, ...], plan: Plan, signature: Signature, path: Path) -> None:
    names: dict[str, Any] = {"input_names": list(signature.specs), "output_names": _output_names(signature)}
    dynamic = {name: axes for name, axes in plan.dynamic.items() if axes}
    torch.onnx.export(module, example, path, dynamo=False, dynamic_axes=dynamic, **names)


def _output_names(signature: Signature) -> list[str]:
    paths = [path for path, leaf in trees.leaves(signature.outputs).items() if isinstance(leaf, Spec)]
    return [
        path if path[:1].isalpha() and path not in signature.inputs else f"output_{path}".rstrip("_") for path in paths
    ]

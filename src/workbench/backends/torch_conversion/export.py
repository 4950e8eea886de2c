"""`torch.export`, through a wrapper that takes and returns flat tensors."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.backends.torch_conversion.stack_traces import without_folders
from workbench.backends.torch_conversion.torch_attention import FUSED_ATTENTION, make_fusable
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.backends.torch_conversion.transformers_layers import with_exportable_experts
from workbench.core import files, trees
from workbench.core.codes import Code
from workbench.core.errors import Unsupported, WorkbenchError, root_cause
from workbench.core.fingerprint import PACKAGE
from workbench.core.signature import Signature, Spec
from workbench.core.torch_compat import small_sizes_stay_dynamic, without_fake_tensor_cache
from workbench.core.torch_errors import converter_reason, error_code
from workbench.loaders.exported import input_specs
from workbench.recipes.plan import Plan

_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class Flat(nn.Module):
    """This wrapper takes and returns flat tensors. Running it fills in `signature.outputs`."""

    def __init__(self, module: nn.Module, plan: Plan, signature: Signature) -> None:
        super().__init__()
        self.model, self.training = module, module.training

        # A closure, because exporters undo or refuse changes to a module's attributes.
        def call(model: nn.Module, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
            flat = []

            def slot(_: str, leaf: Any) -> Any:
                if isinstance(leaf, np.ndarray | np.generic):
                    raise Unsupported("an output is NumPy data, which would be built in as a constant: return a tensor")
                number = type(leaf) in _NUMBER_TYPES
                if not number and not isinstance(leaf, torch.Tensor):
                    return leaf
                flat.append(torch.scalar_tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)]) if number else leaf)
                return Spec(number=number)

            signature.outputs = trees.map_leaves(
                slot, plan.model.call(model, trees.with_tensors(plan.example, tensors))
            )
            if not flat:
                raise Unsupported("every output would be built in as a constant, so there is nothing to run")
            return flat

        self.call: Callable[..., list[torch.Tensor]] = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        outputs = self.call(self.model, tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def as_list(outputs: Any) -> list[torch.Tensor]:
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def module_path(name: str) -> str:
    """Return a submodule's path in the user's model, from its path in `Flat`."""
    return name.removeprefix("model").removeprefix(".")


def program(plan: Plan) -> tuple[torch.export.ExportedProgram, Signature]:
    signature = plan.signature()
    example = trees.tensors(plan.placed(plan.example))
    if sparse := [path for path, tensor in example.items() if tensor.layout != torch.strided]:
        raise Unsupported(f"input {sparse[0]!r} is sparse, and an exported model takes only dense tensors")
    dynamic = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in plan.dynamic.values())
    degenerate = any(example[path].shape[axis] < 2 for path, axes in plan.dynamic.items() for axis in axes)
    flat = Flat(with_exportable_experts(prepare(plan)), plan, signature)
    caching = without_fake_tensor_cache() if any(dynamic) else nullcontext()
    with as_unsupported("torch.export"), torch.no_grad(), small_sizes_stay_dynamic(degenerate), caching:
        exported = torch.export.export(
            flat, tuple(example.values()), dynamic_shapes=(dynamic,) if any(dynamic) else None
        )
    if plan.options.get(FUSED_ATTENTION, True):
        make_fusable(exported.graph_module)
    signature.inputs |= dict(zip(example, input_specs(exported), strict=True))
    for symbol, bounds in exported.range_constraints.items():
        # Export assumes that every dynamic size is at least 2, and its programs still take 0 and 1.
        signature.bounds[str(symbol)] = int(bounds.lower) if bounds.lower > 2 else 0, int(min(bounds.upper, 2**63 - 1))
    return exported, signature


def save(exported: torch.export.ExportedProgram, path: Path, extra_files: dict[str, str] | None = None) -> None:
    for graph in (x.graph for x in exported.graph_module.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in (node for node in graph.nodes if node.meta.get("stack_trace")):
            node.meta["stack_trace"] = without_folders(node.meta["stack_trace"])
    with files.for_torch(path) as file:
        torch.export.save(exported, file, extra_files=extra_files)


@contextmanager
def as_unsupported(tool: str) -> Iterator[None]:
    """Turn a converter's error into `Unsupported`, unless the machine or the workbench itself is at fault."""
    try:
        yield
    except (WorkbenchError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause, code = root_cause(error), error_code(error)
        if code == Code.OUT_OF_MEMORY or isinstance(cause, OSError) or _is_our_bug(cause):
            raise
        raise Unsupported(f"{tool} cannot take this model: {converter_reason(error)}", code=code) from error


def _is_our_bug(error: BaseException) -> bool:
    """Say whether the workbench's own code raised the error.

    A torch operator has no Python frame, and raises a RuntimeError.
    """
    frames = traceback.extract_tb(error.__traceback__)
    in_our_code = bool(frames) and Path(frames[-1].filename).is_relative_to(PACKAGE)
    return in_our_code and not isinstance(error, RuntimeError | WorkbenchError)


def output_specs(exported: torch.export.ExportedProgram) -> list[Spec]:
    values = (node.meta.get("val") for node in exported.graph.output_node().all_input_nodes)
    return [Spec.of(value) for value in values if isinstance(value, torch.Tensor)]

"""Watch which kernels torch really runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from workbench.backends.engines.kernels import Kernels
from workbench.backends.engines.weights import count_weights
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.backends.torch_conversion.torch_weights import Fp8Linear
from workbench.core import trees
from workbench.core.arithmetic import FLOAT_FORMATS
from workbench.core.signature import Inputs
from workbench.core.torch_compat import TorchDispatchMode, pytree, writes_to
from workbench.recipes.plan import Plan

_HEAVY = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "linear", "matmul", "_int_mm")
_INT4_PRODUCT = "_weight_int4pack_mm"
_HEAVY_FAMILIES = ("convolution", "attention", "rnn", "transformer", _INT4_PRODUCT)
# Most CPUs take 50 times as long over these in half precision. Only the types matter to a probe, not the rounding.
_SLOW_IN_HALF = [getattr(torch.ops.aten, name).default for name in ("convolution", "mm", "addmm", "bmm")]
_COPIES = ("_to_copy", "clone", "copy_", "cat", "index", "embedding", "_unsafe_view", "scalar_tensor")


class _Watch(TorchDispatchMode):
    supports_higher_order_operators = True  # such as torch.cond, and the wrapper of an int8 product on CUDA

    def __init__(self) -> None:
        super().__init__()
        self.kernels = Kernels()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = args[0] if func.__name__ == "out_dtype" else func
        name = operator.__name__.partition(".")[0]
        operands = [x.dtype for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        floats = [FLOAT_FORMATS[dtype] for dtype in operands if dtype in FLOAT_FORMATS]
        # Packed weights are stored in bytes, or go to a kernel of their own.
        self.kernels.packed_layers_ran |= _INT4_PRODUCT in name or torch.int8 in operands or torch.uint8 in operands
        # Rotary position embeddings make their angles with an outer product, in fp32 at every precision.
        is_outer = name in ("bmm", "matmul") and args[0].shape[-1] == 1
        if getattr(operator, "namespace", "") == "quantized" and name.startswith(("linear", "conv", "matmul")):
            self.kernels.products += floats[:1] if name.endswith("fp16") else ["int8"]
        elif not is_outer and (name in _HEAVY or any(family in name for family in _HEAVY_FAMILIES)):
            self.kernels.products += ["int8"] if torch.int8 in operands else floats[:1]
        elif not getattr(func, "is_view", False) and name not in _COPIES:
            self.kernels.others += floats[:1]
        else:
            self.kernels.copied += floats[:1]
        if func in _SLOW_IN_HALF and not kwargs and args[0].is_cpu and args[0].dtype in (torch.float16, torch.bfloat16):
            return func(*trees.cast(args, torch.float32)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def watch(run: Callable[[], Any]) -> tuple[Any, Kernels]:
    mode = _Watch()
    mode.kernels.packed_layers_ran = False

    def on_call(layer: torch.nn.Module, _: Any) -> None:
        mode.kernels.packed_layers_ran |= isinstance(layer, Fp8Linear)

    with torch.no_grad(), torch.random.fork_rng(devices=[]), register_module_forward_pre_hook(on_call), mode:
        return run(), mode.kernels


@dataclass
class Probe:
    outputs: Any
    kernels: Kernels
    mutates: bool  # whether a call changes the model's buffers or inputs


def probe(plan: Plan, inputs: Inputs | None = None) -> Probe:
    """Run a fresh copy of the prepared module once."""
    module, inputs = prepare(plan), plan.placed(plan.example if inputs is None else inputs)

    def state() -> list[tuple[int, int]]:
        return [
            (id(x), writes_to(x)) for x in (*module.buffers(), *module.parameters(), *trees.tensors(inputs).values())
        ]

    before = state()
    outputs, kernels = watch(lambda: plan.model.call(module, inputs))
    kernels.weights = count_weights(module)
    return Probe(outputs, kernels, state() != before)

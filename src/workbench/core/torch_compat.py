"""The names in torch that are private, or that differ between the supported releases, 2.11 to 2.16.

They are looked up when used, so that a release without one breaks only the feature that needs it. The exceptions are
the two imports below, which much of torch's own ecosystem relies on. Inductor's names stay in its backends.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "pytree"]

# What workers preload. A module that is missing is skipped.
DISPATCH_IMPORTS = ("torch._dynamo",)  # a TorchDispatchMode imports it
EXPORT_IMPORTS = (*DISPATCH_IMPORTS, "torch.export._trace", "torch._inductor.config")
JIT_LOAD_SOURCE = "from torch.jit._serialization import load  # torch.jit.load, which torch 2.16 dropped"
GLOBAL_HOOKS = [f"_global_forward_{x}" for x in ("pre_hooks", "hooks", "hooks_with_kwargs", "hooks_always_called")]
_FP32_SWITCHES = ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul")
_OFF, _ON, _LOWEST = "ieee", "tf32", "bf16"  # the values of those switches


def _function(module: str, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


# torch 2.16 dropped these three from `torch.jit`. Every supported release has them in these modules.
jit_load = _function("torch.jit._serialization", "load")
jit_script = _function("torch.jit._script", "script")
jit_trace = _function("torch.jit._trace", "trace")
parse_ir = _function("torch._C", "parse_ir")
function_from_graph = _function("torch._C", "_create_function_from_graph")
operator_schemas = _function("torch._C", "_jit_get_schemas_for_operator")
cpu_has_bf16 = _function("torch.cpu", "_is_avx512_bf16_supported")


def operator_types() -> Any:
    return torch._ops.OperatorBase | torch._ops.OpOverloadPacket


def operator_path(value: Any) -> list[str] | None:
    """Return the attributes that lead from `torch` to `torch.ops` or to a part of it, which cannot be pickled."""
    if isinstance(value, torch._ops._Ops | torch._ops._OpNamespace):
        return value.__name__.split(".")[1:]
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ["ops", *str(value).split(".")]
    return ["classes"] if value is torch.classes else None


def is_dtype_assertion(operator: Any) -> bool:
    """Say whether this is the operator with which an exported program checks its dtypes."""
    return operator == torch.ops.aten._assert_tensor_metadata.default


def writes_to(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def map_weights(module: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    module._apply(function)


def current_stream_id(device_index: int) -> int:
    """Return the id of the current CUDA stream, much more quickly than `torch.cuda.current_stream` does."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def small_sizes_stay_dynamic(on: bool) -> AbstractContextManager[Any]:
    """Stop `torch.export` from taking a size of 0 or 1 for a constant."""
    return importlib.import_module("torch.fx.experimental._config").patch(backed_size_oblivious=on)


def without_fake_tensor_cache() -> AbstractContextManager[Any]:
    """With symbolic sizes, an entry of that cache costs more to make and to read than the operator that it spares."""
    return importlib.import_module("torch._dynamo.config").patch(fake_tensor_cache_enabled=False)


def without_checksums() -> AbstractContextManager[Any]:
    """Switch off the checksums, which take most of the time of a large `torch.save`."""
    return importlib.import_module("torch.utils.serialization.config").patch({"save.compute_crc32": False})


def preload_onnx_exporter() -> None:
    """Parse the exporter's operator library once, since that is most of a small export."""
    importlib.import_module("torch.onnx._internal.exporter._compat")
    registration = importlib.import_module("torch.onnx._internal.exporter._registration")
    library = registration.onnxscript_apis
    library.get_torchlib_ops = functools.cache(library.get_torchlib_ops)
    registration.ONNXRegistry.from_torchlib()


def global_settings() -> dict[str, object]:
    """Return what a program can change in torch for the whole process, other than by replacing an attribute."""
    flags = "mkldnn_enabled mkldnn_deterministic nnpack_enabled cudnn_enabled cudnn_benchmark cudnn_deterministic"
    flags += " flash_sdp_enabled math_sdp_enabled mem_efficient_sdp_enabled math_sdp_allow_fp16_bf16_reduction"
    flags += " deterministic_algorithms graph_executor_optimize qengine tracing_state"
    readers = [f"_get_{flag}" for flag in flags.split()]
    readers += ["_len_torch_function_stack", "_len_torch_dispatch_stack", "_jit_texpr_fuser_enabled"]
    readers += ["_jit_llga_enabled", "is_grad_enabled", "is_inference_mode_enabled", "is_anomaly_enabled"]
    readers += ["get_default_dtype", "get_num_interop_threads"]
    found: dict[str, object] = {name: getattr(torch._C, name, lambda: None)() for name in readers}
    for name in ("torch._dynamo.config", "torch._inductor.config", "torch.fx.experimental._config"):
        if config := sys.modules.get(name):
            with warnings.catch_warnings(action="ignore"):  # some are deprecated
                found[name] = {key: getattr(config, key) for key in config._config if _is_plain(config, key)}
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    precisions = [torch._C._get_fp32_precision_getter(*switch) for switch in _FP32_SWITCHES]
    return found | {
        "fp32 precision": [_OFF if x == "none" else x for x in precisions],
        "autocast": [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")],
        "attention's fast path": torch.backends.mha.get_fastpath_enabled(),
        "hooks": [list(getattr(torch.nn.modules.module, name, ())) for name in GLOBAL_HOOKS],
        "operators": {x for x in (*torch.library._defs, *torch.library._impls) if not x.startswith("workbench")},
        "libraries": set(torch.ops.loaded_libraries),
        "compiled code": bool(counters.get("inductor")),
        "CUDA": torch.cuda.is_initialized(),
    }


def _is_plain(config: Any, key: str) -> bool:
    return isinstance(config._config[key].default, bool | int | float | str | None)


def forget_traced_code() -> None:
    """Dynamo remembers the shapes that it has seen, and would make them dynamic in a later build."""
    if (utilities := sys.modules.get("torch._dynamo.utils")) and utilities.counters:
        torch.compiler.reset()


def cpu_fp32_is_exact() -> bool:
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", _OFF)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid reduced-precision fp32 arithmetic, and put the user's settings back afterwards.

    This runs on every call of an engine. Through `torch.backends`, it would take longer than a small GPU kernel.
    """
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    before = matmul, convolution, _, on_cpu = [read(*switch) for switch in _FP32_SWITCHES]
    # torch refuses to read its older flags while they disagree with these, and its compilers still read them.
    torch._C._set_cudnn_allow_tf32(allowed)
    torch._C._set_cublas_allow_tf32(allowed)
    for library, operator in _FP32_SWITCHES:
        write(library, operator, _ON if allowed and library == "cuda" else _OFF)
    try:
        yield
    finally:
        torch._C._set_cudnn_allow_tf32(convolution == _ON)
        torch.set_float32_matmul_precision("medium" if on_cpu == _LOWEST else "high" if matmul == _ON else "highest")
        for (library, operator), value in zip(_FP32_SWITCHES, before, strict=True):
            write(library, operator, value)


def scaled_product(
    left: torch.Tensor, right: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """Multiply two fp8 matrices, with a scale for each of the result's rows and columns."""
    return torch._scaled_mm(left, right, rows, columns, bias, out_dtype=torch.bfloat16, use_fast_accum=True)

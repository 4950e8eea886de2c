"""torch's profiler: each operator's time, under the module that called it. On CUDA, that is its kernels' time."""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from workbench.backends.engines.profiling import UNFUSED_ATTENTION, KernelTime, MakeCall
from workbench.backends.torch_conversion.export import module_path
from workbench.core import cache
from workbench.core.recipe import ROOT
from workbench.reports.profile import CASTS, COPIES

_SCOPE = "layer: "
_CASTING = ("to", "_to_copy", "type_as")
_MOVING = ("contiguous", "clone", "copy_", "reshape", "flatten", "view_as", "reshape_as")
Event = dict[str, Any]


def label_layers(module: Any, *, flat: bool = False) -> None:
    """Make each layer name itself to the profiler.

    This cannot be undone, so pass a copy. Hooks would not do: they switch off the fused path of nn.TransformerEncoder.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule) or "_labelled" in vars(module):
        return
    vars(module)["_labelled"] = True
    for path, part in module.named_modules():
        if isinstance(part, fx.GraphModule):
            for node in (x for x in part.graph.nodes if x.op == "call_function" and x.meta.get("nn_module_stack")):
                owner = list(node.meta["nn_module_stack"].values())[-1][0]
                node.target = _scoped(node.target, module_path(owner) if flat else owner)
            part.recompile()
        elif path and not isinstance(part, torch.jit.ScriptModule):
            part.forward = functools.wraps(part.forward)(_scoped(part.forward, path))


def _scoped(function: Callable[..., Any], path: str) -> Callable[..., Any]:
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(_SCOPE + path):
            return function(*args, **kwargs)

    return in_scope


def trace(call: Callable[[], object], calls: int, device: str, activities: list[Any], **more: Any) -> dict[str, Any]:
    """Profile the calls, and return the trace in Chrome's format."""
    with torch.profiler.profile(activities=activities, **more) as profiler:
        for _ in range(calls):
            call()
        if device != "cpu":
            torch.cuda.synchronize(device)
    with cache.Scratch() as folder:
        profiler.export_chrome_trace(str(folder / "trace.json"))
        return json.loads((folder / "trace.json").read_bytes())


def device_times(events: list[Event], key: str) -> Counter[Any]:
    """Return the microseconds of work on the GPU, by the argument that links it to what launched it."""
    spent = Counter[Any]()
    for event in (x for x in events if x.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")):
        spent[event["args"].get(key)] += event["dur"]
    return spent


def kernel_times(make_call: MakeCall, calls: int, device: str, *, script: bool, flat: bool) -> list[KernelTime]:
    """Time each kernel. `flat` says that the model was traced inside a wrapper."""
    call, kinds = make_call(), torch.profiler.ProfilerActivity
    for _ in range(3 if script else 1):  # TorchScript optimises itself in these
        call()
    hierarchy: dict[str, Any] = {"with_modules": True, "with_stack": True} if script else {}
    activities = [kinds.CPU] if device == "cpu" else [kinds.CPU, kinds.CUDA]
    events = trace(call, calls, device, activities, **hierarchy)["traceEvents"]
    on_device = device_times(events, "External id")
    found = []
    for layer, (outer, *inner) in _operators(events, flat):
        spent = (
            outer["dur"] if device == "cpu" else sum(on_device[x["args"].get("External id")] for x in (outer, *inner))
        )
        name = re.sub(r"^aten::|^graph_\d+_", "", outer["name"])
        if any(x["name"] == "aten::copy_" for x in (outer, *inner)):
            layer = CASTS if name in _CASTING else COPIES if name in _MOVING else layer
        if any(x["name"] == f"aten::{UNFUSED_ATTENTION}" for x in inner):
            name = UNFUSED_ATTENTION
        found.append(KernelTime((layer,), name, spent / 1e3))
    return found


def _operators(events: list[Event], flat: bool) -> list[tuple[str, list[Event]]]:
    """Return each outermost operator with those inside it, and its layer."""
    found: list[tuple[str, list[Event]]] = []
    scopes, busy_until = list[Event](), 0.0
    spans = (x for x in events if x.get("cat") in ("cpu_op", "user_annotation"))
    for event in sorted(spans, key=lambda x: (x["ts"], -x["dur"])):
        if event["name"].startswith(_SCOPE):
            scopes.append(event)
        elif event["ts"] < busy_until:
            found[-1][1].append(event)
        elif event["cat"] == "cpu_op" and re.search(r"::|cpp_|triton_|^fused", event["name"]):
            scopes = [x for x in scopes if x["ts"] + x["dur"] > event["ts"]]
            layer = scopes[-1]["name"].removeprefix(_SCOPE) if scopes else _script_layer(event, flat)
            found.append((layer or ROOT, [event]))
            busy_until = event["ts"] + event["dur"]
    return found


def _script_layer(event: Event, flat: bool) -> str:
    path = ".".join(re.findall(r"\.([^.()]+)\([^()]*\)::", event["args"].get("Module Hierarchy", "")))
    return module_path(path) if flat else path

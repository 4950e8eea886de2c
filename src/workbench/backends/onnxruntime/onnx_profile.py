"""What ONNX Runtime's profile says of a run: each node's number format, and the provider that ran it."""

import math
import re
from dataclasses import replace
from typing import Any

from workbench.backends.engines.kernels import Kernels, products_in
from workbench.core.errors import Unavailable
from workbench.core.precisions import precision_of
from workbench.reports.ran_as import RanAs

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
FORMATS = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "double": "fp64", "int8": "int8", "uint8": "int8"}
_HEAVY = re.compile("Conv|Gemm|MatMul|Attention|LSTM|GRU|RNN|Einsum")
_MOVES = re.compile(
    "Cast|Reshape|^Transpose$|Shape|Size|queeze|Gather|Concat|Slice|Split|Expand|Tile|Identity|Flatten"
    "|Memcpy|Constant|Reorder"
)
Node = dict[str, Any]


class SessionProfile:
    def __init__(self, events: list[dict[str, Any]]) -> None:
        nodes = {x["name"]: x["args"] for x in events if x.get("cat") == "Node" and "provider" in x.get("args", ())}
        self._nodes: list[Node] = [node for node in nodes.values() if "Memcpy" not in node["op_name"]]

    def kernels(self) -> Kernels:
        kernels = Kernels(copied=[name for node in self._nodes if not _computes(node) for name in _formats(node)])
        for node in filter(_computes, self._nodes):
            kind, formats = node["op_name"], _formats(node)
            if formats and is_product(kind):  # the fused dynamic kernel takes floats, and quantises them itself
                kernels.products += ["int8" if kind.startswith("DynamicQuantize") else formats[0]] * products_in(kind)
            elif formats and not precision_of(formats[0]).quantised:
                kernels.others.append(formats[0])
        return kernels

    def placed(self, seen: RanAs, provider: str) -> RanAs:
        """Return `seen`, with a caveat for the work that `provider` left to others."""
        own = [node for node in self._nodes if node["provider"] == provider]
        others = [node for node in self._nodes if node["provider"] != provider]
        arithmetic = [node for node in others if _computes(node) and _formats(node)]
        if arithmetic and not any(map(_computes, own)):
            fallback = arithmetic[0]["provider"]
            raise Unavailable(f"{provider} has no {_kinds(arithmetic)}, so the model fell back to {fallback}")
        shortfall = ""
        if not own and provider != CPU:
            shortfall = f"no node ran on {provider.removesuffix('ExecutionProvider')}"
            if others:
                where = others[0]["provider"]
                seen = replace(seen, provider=where, device="cpu" if where == CPU else seen.device)
        elif bulky := [node for node in others if _computes(node) and _is_bulky(node)]:
            shortfall = f"{_kinds(bulky)} on another provider"
        return replace(seen, caveat="; ".join(filter(None, [seen.caveat, shortfall])))


def is_product(operator: str) -> bool:
    return bool(_HEAVY.search(operator))


def computes(operator: str) -> bool:
    return not _MOVES.search(operator)


def _computes(node: Node) -> bool:
    return computes(node["op_name"])


def _formats(node: Node) -> list[str]:
    return [FORMATS[name] for entry in node["input_type_shape"] for name in entry if name in FORMATS]


def _is_bulky(node: Node) -> bool:
    """Arithmetic on sizes stays on the CPU by design: a shape in integers, or a few scale factors in floats."""
    inputs = (item for entry in node["input_type_shape"] for item in entry.items())
    return any(math.prod(shape) > (4 if kind in FORMATS else 8) for kind, shape in inputs)


def _kinds(nodes: list[Node]) -> str:
    return ", ".join(sorted({node["op_name"] for node in nodes}))

"""How to run a saved engine without the workbench."""

from dataclasses import dataclass
from typing import Any

import torch

from workbench.core.precisions import BF16, precision_of
from workbench.recipes.plan import Plan


@dataclass
class Serving:
    """The one loader of a runtime's files, for a bundle's check.py and for a reproducer. Both import os and sys."""

    packages: list[str]
    settings: dict[str, Any]  # the runtime's settings, as plain data
    code: str  # defines `load(path, settings)`, which returns a function from a list of arrays to a list of arrays

    def source(self, arguments: str = "*x") -> str:
        """Return the code. A torch model is called with `arguments`, which are made from the list of tensors `x`."""
        return self.code.replace("ARGUMENTS", arguments)


_TORCH = """import torch
from torch.utils._pytree import tree_leaves
{imports}

def load(path, settings):
    torch.set_num_threads(settings["threads"])
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
    model = {opening}

    def run(arrays):
        x = [torch.as_tensor(array, device=settings["device"]) for array in arrays]
        x = [item.bfloat16() if settings["bf16"] and item.dtype == torch.float32 else item for item in x]
        with torch.no_grad(){context}:
            outputs = [torch.as_tensor(item) for item in tree_leaves(model(ARGUMENTS)) if item is not None]
        return [(item.float() if item.dtype == torch.bfloat16 else item).cpu().numpy() for item in outputs]

    return run
"""


def with_torch(plan: Plan, threads: int, opening: str, imports: str = "", context: str = "") -> Serving:
    """`opening` is an expression for the model at `path`. NumPy has no bf16, so such tensors travel as fp32."""
    runs_at = precision_of(plan.runs_at)
    packages = ["torch"]
    if runs_at.activations or (runs_at.quantised and plan.model.is_engine):  # A file may hold torchao's tensors.
        packages.append("torchao")
        imports += "\nimport torchao.quantization  # its tensors and operators\n"
    settings = {"device": plan.device, "threads": threads, "tf32": runs_at.tf32, "bf16": plan.dtype == BF16.dtype}
    code = _TORCH.format(imports=imports, opening=opening, context=context and f", {context}")
    return Serving(packages, settings, code)


def unsaved_torch_settings(plan: Plan) -> list[str]:
    if plan.device == "cpu" or plan.dtype != torch.float32:
        return []
    tf32 = precision_of(plan.runs_at).tf32
    return [f"set torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32 to {tf32}"]

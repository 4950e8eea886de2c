"""Values for the inputs of an IR graph, as text that a reader can edit."""

import ast
import math
import re
from collections.abc import Collection
from typing import Any

import torch

from workbench.core import memory
from workbench.core.errors import InputError
from workbench.core.signature import Inputs
from workbench.loaders.torchscript import IrModel

_MOST_WRITTEN = 400  # elements; a larger tensor is drawn, and not shown
_COUNTS = re.compile("shift|pow")  # their later operands may not be negative
_INDICES = re.compile("index|gather|scatter|embedding|take|one_hot")
_DEFAULTS = {"float": -1.5, "bool": True, "str": "", "NoneType": None, "complex": 1 - 2j}


def _arguments(model: IrModel) -> dict[str, Any]:
    """Return the graph's arguments together with the graph, which owns their memory."""
    graph = model.graph()
    return {name: (value, graph) for name, value in zip(model.names, graph.inputs(), strict=True)}


def draw(model: IrModel) -> Inputs:
    """Draw signed and varied values, never zero, so that a wrong rounding shows and nothing divides by zero."""
    generator = torch.Generator().manual_seed(0)
    return {name: _draw(value, value.type(), generator) for name, (value, _) in _arguments(model).items()}


def _draw(value: Any, kind: Any, generator: torch.Generator) -> Any:
    if isinstance(kind, torch.OptionalType):
        return _draw(value, kind.getElementType(), generator)
    if isinstance(kind, torch.ListType):
        whole = isinstance(kind.getElementType(), torch.IntType)
        return [1, 0] if whole else [_draw(value, kind.getElementType(), generator) for _ in range(2)]
    readers = " ".join(use.user.kind() for use in value.uses() if use.offset)
    if not isinstance(kind, torch.TensorType):
        return _DEFAULTS.get(str(kind), 1 if _is_an_axis(value) else 3 if _COUNTS.search(readers) else -3)
    sizes = (3, 4) if kind.dim() is None else kind.varyingSizes() or ()
    shape, dtype = [size if size is not None else 3 for size in sizes], kind.dtype() or torch.float32
    memory.require(8 * (count := math.prod(shape)), "Inputs of that size")
    order = torch.randperm(count, generator=generator).view(shape)
    signs = 1 - 2 * ((order + 1) % 2)
    if dtype == torch.bool:
        return signs > 0
    if dtype.is_floating_point or dtype.is_complex:
        return (signs * (0.1 + 3 * torch.rand(shape, generator=generator).double()).round(decimals=3)).to(dtype)
    if _INDICES.search(readers):
        return (order % 2).to(dtype)
    magnitudes = torch.randint(1, 4 if _COUNTS.search(readers) else 20, shape, generator=generator)
    return (magnitudes * signs if dtype.is_signed and not _COUNTS.search(readers) else magnitudes).to(dtype)


def _is_an_axis(value: Any) -> bool:
    """Say whether a value is used as an axis, a count or a size, and not as an operand."""
    formals = ((use.user.schema().partition("(")[2].split(", "), use.offset) for use in value.uses())
    names = ([x for x in arguments if x != "*"][offset:][:1] for arguments, offset in formals)
    return not any(re.search(r" (other|exponent|value|min|a|b)\b", name) for found in names for name in found)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _plain(value.tolist())
    return (
        [_plain(x) for x in value]
        if isinstance(value, list)
        else float(f"{value:.4g}")
        if type(value) is float
        else value
    )


def as_text(inputs: Inputs) -> str:
    shown = {name: x for name, x in inputs.items() if not isinstance(x, torch.Tensor) or 0 < x.numel() <= _MOST_WRITTEN}
    return "\n".join(f"{name} = {_plain(value)!r}" for name, value in shown.items())


def completed(model: IrModel, text: str, drawn_lines: Collection[str]) -> tuple[str, list[str]]:
    """Return the text with a value for each input, and those of its lines that were drawn.

    Whatever the reader typed stays as it is. Only `drawn_lines` are replaced, since they follow the graph's inputs.
    """
    kept = [line for line in text.splitlines() if line not in drawn_lines]
    typed = {name for line in kept for name in re.findall(r"(?:^|;)\s*(\w+)\s*=", line)}
    fresh = {line.partition(" = ")[0]: line for line in as_text(draw(model)).splitlines()}
    fresh = {name: line for name, line in fresh.items() if name not in typed}
    waiting, lines = dict(fresh), []
    for line in text.rstrip().splitlines():
        if line not in drawn_lines:
            lines.append(line)
        elif new := waiting.pop(line.partition(" = ")[0], None):
            lines.append(new)
    return "\n".join([*lines, *waiting.values()]), list(fresh.values())


class _NotFinite(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def from_text(model: IrModel, text: str) -> Inputs:
    """Read inputs from lines like `x = [1, -2]`. An input that is left out is drawn at random."""
    inputs = draw(model)
    try:
        statements: Any = ast.parse(text.strip()).body
    except SyntaxError as error:
        raise InputError(f"Bad values at line {error.lineno}: {error.msg}.") from None
    for statement in statements:
        try:
            name, value = statement.targets[0].id, ast.literal_eval(_NotFinite().visit(statement.value))
            if name not in inputs:
                known = f"The graph has no input {name}: it takes {', '.join(inputs) or 'nothing'}"
                raise InputError(f"Bad values at line {statement.lineno}. {known}.")
            inputs[name] = _like(inputs[name], value)
        except InputError:
            raise
        except (AttributeError, ValueError, TypeError, RuntimeError, OverflowError):
            example = f"Give one of {', '.join(inputs)} a value of its type, as in {as_text(inputs)[:60]!r}"
            raise InputError(f"Bad values at line {statement.lineno}. {example}.") from None
    return inputs


def _like(drawn: Any, value: Any) -> Any:
    if isinstance(drawn, torch.Tensor) and value is not None:
        tensor = torch.tensor(value, dtype=drawn.dtype)
        if not (drawn.is_floating_point() or drawn.is_complex()) and tensor.tolist() != value:
            raise ValueError  # such as 1.5 for an integer
        return tensor
    if isinstance(drawn, list):
        return [_like(drawn[0], item) for item in value]
    return float(value) if type(drawn) is float else value

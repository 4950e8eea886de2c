"""Checks of mul, div, remainder and size arithmetic as TorchScript IR, after Baidu Poros's converter tests."""

from collections.abc import Sequence

import torch

from workbench.reports.suite import Check

__all__ = ["original_checks", "stronger_checks"]

_TOLERANCE = 2e-6
Shape = Sequence[int]
_BROADCASTS = [((5,), (5,)), ((3, 4), (4,)), ((4,), (3, 4)), ((4, 1), (1, 4)), ((3, 4, 3), (4, 3)), ((4, 3), (3, 4, 3))]


def _label(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _binary(name: str, operator: str, left: torch.Tensor, right: torch.Tensor | float) -> Check:
    call = f"  %z : Tensor = aten::{operator}(%x, %y)\n  return (%z)\n"
    if isinstance(right, torch.Tensor):
        return Check(name, f"graph(%x : Tensor, %y : Tensor):\n{call}", (left, right), tolerance=_TOLERANCE)
    constant = f"  %y : {type(right).__name__} = prim::Constant[value={right}]()\n"
    return Check(name, f"graph(%x : Tensor):\n{constant}{call}", (left,), tolerance=_TOLERANCE)


def _on_sizes(name: str, operator: str, minus: int, shapes: Sequence[Shape]) -> Check:
    """Check `x + operator(x.shape[0] - minus, x.shape[1])`, built once for all the shapes."""
    text = f"""graph(%x : Tensor):
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %minus : int = prim::Constant[value={minus}]()
  %rows : int = aten::size(%x, %zero)
  %columns : int = aten::size(%x, %one)
  %left : int = aten::sub(%rows, %minus)
  %size : {"float" if operator == "div" else "int"} = aten::{operator}(%left, %columns)
  %z : Tensor = aten::add(%x, %size, %one)
  return (%z)
"""
    first, *others = (torch.zeros(shape, dtype=torch.float32 if operator == "div" else torch.int32) for shape in shapes)
    return Check(name, text, first, others, tolerance=0.0)


def original_checks(seed: int = 0) -> list[Check]:
    """Return all 44 checks. Those on sizes run at their smallest, usual and largest shapes."""
    generator, checks = torch.Generator().manual_seed(seed), []

    def draw(shape: Shape) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    for operator in ("mul", "mul_", "div", "div_", "remainder"):
        name, scalar = operator.replace("_", "_inplace"), -0.4 if operator == "remainder" else 2.4
        for left, right in _BROADCASTS:
            if not operator.endswith("_") or torch.broadcast_shapes(left, right) == left:
                checks.append(_binary(f"{name}_{_label(left)}_by_{_label(right)}", operator, draw(left), draw(right)))
        checks += [_binary(f"{name}_scalar_{_label(x)}", operator, draw(x), scalar) for x in ((5,), (3, 4, 3))]
    checks += [
        _binary("div_int32_by_int32", "div", torch.tensor([14]).int(), torch.tensor([2]).int()),
        _binary("div_scalar_float32_by_int", "div", torch.tensor([15.3]), 3),
        _binary("div_scalar_int32_by_float", "div", torch.tensor([15]).int(), 2.4),
        _on_sizes("size_mul", "mul", 0, [(2, 3), (2, 3), (4, 5)]),
    ]
    for operator, low, high in (
        ("div", (4, 5), (10, 8)),
        ("floordiv", (10, 4), (12, 5)),
        ("__round_to_zero_floordiv", (10, 4), (12, 5)),
    ):
        for suffix, minus in (("", 0), ("_neg", 100)):
            checks.append(_on_sizes(f"size_{operator.lstrip('_')}{suffix}", operator, minus, [low, low, high]))
    return checks


def stronger_checks() -> list[Check]:
    """Return checks for faults that the original ones miss.

    10 // 4 and 12 // 5 are both 2, so a frozen size would pass there, and 14 / 2 is 7 however it is rounded.
    """
    return [
        _on_sizes("size_floordiv_12x4", "floordiv", 0, [(10, 4), (12, 4), (12, 5)]),
        _on_sizes("size_round_to_zero_floordiv_12x4", "__round_to_zero_floordiv", 0, [(10, 4), (12, 4), (12, 5)]),
        _binary("div_int32_7_by_2", "div", torch.tensor([7]).int(), torch.tensor([2]).int()),
    ]

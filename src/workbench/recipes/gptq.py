"""GPTQ (Frantar et al., 2022): round a column at a time, and move its error onto the columns that are still free.

The columns are taken by falling activation energy. Each group's grid is fixed beforehand, so the result has the
layout of plain rounding, and no runtime needs an index.
"""

import torch

from workbench.recipes.rounding import RoundedWeight, grid, round_to_nearest
from workbench.recipes.weight_formats import Format

_DAMPING = 0.05  # of the mean diagonal; it keeps the fit from trusting directions that the data hardly shows
_BLOCK = 128  # columns whose errors reach the later columns in one product


def fit(matrix: torch.Tensor, hessian: torch.Tensor, to: Format) -> RoundedWeight:
    """`hessian` is the sum of the outer products of the layer's inputs. The work is done on its device."""
    energy = hessian.diagonal()
    if not hessian.isfinite().all() or not energy.any():
        return round_to_nearest(matrix, to)
    matrix = matrix.to(hessian.device, torch.float32)
    scales, zero_points = grid(matrix, to)
    order = energy.argsort(descending=True, stable=True)
    spread = _error_spread(hessian[order][:, order] / energy.mean())
    groups, top = (order // (to.group or len(order))).tolist(), 2**to.bits - 1
    # Each row of these is a column of the weight, so that a step of the loop reads contiguous memory.
    columns, steps = matrix.T[order].contiguous(), scales.T.contiguous()
    lowest, highest = -zero_points.T.contiguous(), top - zero_points.T.contiguous()
    levels = torch.empty_like(columns)
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        for index in range(start, end):
            group, column = groups[index], columns[index]
            level = torch.div(column, steps[group], out=levels[index]).round_().clamp_(lowest[group], highest[group])
            error = column.addcmul_(level, steps[group], value=-1)
            columns[index + 1 : end].addr_(spread[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, columns[start:end], alpha=-1)
    codes = levels[order.argsort()].T.unflatten(1, (scales.shape[1], -1)) + zero_points[..., None]
    return RoundedWeight(codes.flatten(1).to(torch.uint8).contiguous(), scales, zero_points.to(torch.uint8), to.bits)


def _error_spread(hessian: torch.Tensor) -> torch.Tensor:
    """Return, in each row, the share of that column's error that each later column takes up.

    That is the upper Cholesky factor of the inverse, over its diagonal. Factoring the reversed matrix gives its
    inverse directly, which saves an inversion and a second factoring.
    """
    hessian.diagonal().add_(_DAMPING)
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(upper), device=upper.device)
    factor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return factor / factor.diagonal()[:, None]

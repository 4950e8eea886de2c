"""The weights of a torch module, and what its layers multiply them with."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from workbench.core import progress, trees
from workbench.core.arithmetic import plain_torch
from workbench.core.recipe import ROOT
from workbench.core.signature import Inputs
from workbench.recipes.fitting import Report, WeightSource
from workbench.recipes.weight_formats import Role, WeightLayer

_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d
_MOST_VALUES = 2**25  # of a convolution's patches at once
Call = Callable[[nn.Module, Inputs], Any]


class _SeenAll(BaseException):
    """The watched layers have all run, so the rest of the pass is not needed. No model's `except` catches this."""


class TorchSource(WeightSource):
    """`module` keeps its unrounded weights for as long as this is used. `call` runs it on named inputs.

    The weights are rounded on `device`, which changes only how long that takes.
    """

    def __init__(self, module: nn.Module, call: Call, device: str = "cpu") -> None:
        self._module, self._call, self._device = module, call, device
        parts: list[Any] = list(module.modules())
        heads = [x.get_output_embeddings() for x in parts if hasattr(x, "get_output_embeddings")]
        tied: dict[int, list[tuple[str, nn.Module, str]]] = {}
        for path, part, attribute in _weights_of(module):
            tied.setdefault(id(getattr(part, attribute)), []).append((path, part, attribute))
        self.owners: dict[WeightLayer, list[tuple[nn.Module, str]]] = {}  # the modules and attributes that hold each
        for holders in tied.values():
            roles = {_role(part, heads) for _, part, _ in holders}
            role = Role.HEAD if len(roles) > 1 else roles.pop()
            _, part, attribute = holders[0]
            layer = WeightLayer(tuple(path for path, _, _ in holders), role, *as_matrix(part, attribute).shape)
            self.owners[layer] = list(dict.fromkeys((part, attribute) for _, part, attribute in holders))
        self.layers = list(self.owners)
        self._calls: list[Counter[nn.Module]] = []  # how often each batch calls each layer, once that is known

    def matrix(self, layer: WeightLayer) -> torch.Tensor:
        return as_matrix(*self.owners[layer][0]).to(self._device)

    def watch_inputs(
        self, layers: Sequence[WeightLayer], batches: Sequence[Inputs], device: str, report: Report
    ) -> None:
        watched = {part: layer for layer in layers for part, _ in self.owners[layer] if _can_be_watched(part)}
        home = next(self._module.parameters()).device
        try:
            self._module.to(device if _fits(self._module, device) else home)
            with torch.no_grad(), plain_torch(device):
                for number, batch in enumerate(batches if watched else ()):
                    progress.step(f"running calibration batch {number + 1:,} of {len(batches):,} for {layers[0].name}")
                    self._watch_batch(number, batch, watched, report)
        finally:
            self._module.to(home)

    def _watch_batch(self, number: int, batch: Inputs, watched: dict[nn.Module, WeightLayer], report: Report) -> None:
        place, counts = next(self._module.parameters()), Counter[nn.Module]()
        batch = trees.map_tensors(lambda x: x.to(place.device, place.dtype if x.is_floating_point() else None), batch)
        is_known = number < len(self._calls)
        left = sum(self._calls[number][part] for part in watched) if is_known else -1

        def hook(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal left
            counts[part] += 1
            if part in watched:
                for rows in input_rows(part, [*args, *kwargs.values()][0].detach(), batch.get("attention_mask")):
                    report(watched[part], rows)
                if (left := left - 1) == 0:
                    raise _SeenAll

        with contextlib.ExitStack() as hooks, contextlib.suppress(_SeenAll):
            for part in {part for holders in self.owners.values() for part, _ in holders}:
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
            if left:
                self._call(self._module, batch)
        if not is_known:
            self._calls.append(counts)


def _weights_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each weight's layer name, module and attribute. A pruned weight is no parameter, and is left out."""
    for path, part in module.named_modules(remove_duplicate=False):
        attribute = weight_attribute(part)
        known = isinstance(part, nn.Linear | _CONVOLUTIONS | nn.Embedding | nn.EmbeddingBag | nn.MultiheadAttention)
        if known or is_transposed(part):
            weight = dict(part.named_parameters(recurse=False)).get(attribute)
            if weight is None or not weight.is_floating_point() or getattr(part, "max_norm", None):
                continue
            if weight.numel() and all(end.isfinite() for end in weight.detach().aminmax()):
                yield path or ROOT, part, attribute


def weight_attribute(part: nn.Module) -> str:
    return "in_proj_weight" if isinstance(part, nn.MultiheadAttention) else "weight"


def is_transposed(part: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is [inputs, outputs]."""
    return type(part).__name__ == "Conv1D" and hasattr(part, "nf")


def as_matrix(part: nn.Module, attribute: str) -> torch.Tensor:
    weight = getattr(part, attribute).detach()
    return weight.T if is_transposed(part) else weight.flatten(1)


def _role(part: nn.Module, heads: list[Any]) -> Role:
    if isinstance(part, nn.Embedding | nn.EmbeddingBag):
        return Role.EMBEDDING
    return Role.CONVOLUTION if isinstance(part, _CONVOLUTIONS) else Role.HEAD if part in heads else Role.LINEAR


def _can_be_watched(part: nn.Module) -> bool:
    """Each group of a grouped convolution has other inputs, and so would need a Hessian of its own."""
    if isinstance(part, _CONVOLUTIONS):
        return part.groups == 1
    return isinstance(part, nn.Linear) or is_transposed(part)


def _fits(module: nn.Module, device: str) -> bool:
    return device == "cpu" or sum(x.nbytes for x in module.parameters()) < torch.cuda.mem_get_info(device)[0] / 2


def input_rows(part: nn.Module, given: torch.Tensor, mask: Any = None) -> Iterator[torch.Tensor]:
    """Yield the vectors that a layer multiplies with its matrix, without those of padded tokens."""
    if isinstance(part, _CONVOLUTIONS):
        padding = [(0, 0)] * len(part.kernel_size) if isinstance(part.padding, str) else [(x, x) for x in part.padding]
        batched = given if given.ndim == len(part.kernel_size) + 2 else given[None]
        yield from patches(batched, part.kernel_size, part.stride, part.dilation, padding)
    else:
        yield token_rows(given, mask)


def token_rows(given: torch.Tensor, mask: Any = None) -> torch.Tensor:
    if isinstance(mask, torch.Tensor) and given.ndim == 3 and given.shape[:2] == mask.shape:
        return given[mask.to(given.device) != 0]
    return given.reshape(-1, given.shape[-1])


def patches(
    given: torch.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Iterator[torch.Tensor]:
    """Yield what a convolution of any rank sees at each place, as [places, channels * kernel]."""
    windows = nn.functional.pad(given, [size for ends in reversed(padding) for size in ends])
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
        windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    windows = windows.movedim(1, 1 + len(kernel))
    for items in windows.split(max(1, _MOST_VALUES // max(1, windows[:1].numel()))):
        yield items.flatten(1 + len(kernel)).flatten(0, -2)

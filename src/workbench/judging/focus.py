"""The part of a call's outputs that is judged: those that the user chose, without a text's padded positions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from workbench.core import trees
from workbench.core.errors import unknown
from workbench.inputs import held_out


@dataclass(frozen=True)
class Focus:
    outputs: tuple[str, ...] = ()  # names or positions; empty means all
    tokens: torch.Tensor | None = None  # [batch, length]; False where there is padding
    partly: bool = False  # one side is a file, which may have been exported with only some of the outputs
    lone_output: str = ""  # the name that a file gives its only output
    batch_size: int = 1
    calibrated_on: frozenset[int] = frozenset()  # the digests of the items that a calibrated build has seen
    unseen: tuple[bool, ...] = ()  # for each item of the call, whether it is none of those

    def on(self, inputs: Mapping[str, Any]) -> "Focus":
        """Return the focus for the call with these inputs."""
        given = trees.tensors(inputs)
        mask = attention_mask(inputs)
        decoder = given.get("decoder_input_ids")  # its positions are not the mask's, unless it is the same text
        if decoder is not None and not torch.equal(decoder, given.get("input_ids", decoder[:0])):
            mask = None
        tokens = mask if mask is not None and mask.any(1).all() and not mask.all() else None
        unseen = tuple(held_out.unseen_items(dict(inputs), self.calibrated_on)) if self.calibrated_on else ()
        return replace(self, tokens=tokens, batch_size=held_out.batch_size(dict(inputs)), unseen=unseen)

    def batch_axis(self, output: torch.Tensor) -> int:
        """Return the axis of an output that counts the items: the first, or the second as in a recurrent state."""
        return int(output.ndim > 2 and output.shape[0] != self.batch_size == output.shape[1] > 1)

    def held_out_rows(self, output: torch.Tensor) -> torch.Tensor | None:
        """Return the items that calibration has not seen, if the output holds these beside some that it has."""
        if len(set(self.unseen)) < 2 or not output.ndim or output.shape[self.batch_axis(output)] != len(self.unseen):
            return None
        return torch.tensor(self.unseen).nonzero().flatten()

    def chosen(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        return {path: leaf for path, leaf in leaves.items() if not self.outputs or self._names(path)}

    def require(self, outputs: Any) -> None:
        paths = list(trees.leaves(outputs, "output"))
        for name in self.outputs:
            if not any(name in self._names(path) for path in paths):
                raise unknown("output", name, [path.removeprefix("output.") for path in paths])

    def _names(self, path: str) -> list[str]:
        """Return the chosen names that cover this path."""
        return [name for name in self.outputs if re.match(rf"(output\.)?{re.escape(name)}(\.|$)", path)]

    def without_padding(self, path: str, leaf: Any) -> Any:
        """Put zeros at the padded positions of an output that has a value or a vector for each token."""
        tokens = self.tokens
        if tokens is None or not isinstance(leaf, torch.Tensor) or leaf.shape[:2] != tokens.shape:
            return leaf
        if leaf.ndim != 3 and not (leaf.ndim == 2 and re.search("start|end|token", path)):  # it may be [batch, classes]
            return leaf
        return leaf.masked_fill(~tokens.to(leaf.device).view(*tokens.shape, *[1] * (leaf.ndim - 2)), 0)


def attention_mask(inputs: Mapping[str, Any]) -> torch.Tensor | None:
    """Return the call's attention mask as booleans, if it has one of ones and zeros."""
    for path, mask in trees.tensors(inputs).items():
        if path.rpartition(".")[2] == "attention_mask" and mask.ndim == 2 and ((mask == 0) | (mask == 1)).all():
            return mask.bool().cpu()
    return None

"""The inputs and outputs of a language model's file with past keys and values, as optimum names them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from workbench.core.errors import InputError
from workbench.core.signature import Inputs, Signature, Spec

IDS, MASK, POSITIONS, BRANCH, LOGITS = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "logits"
KEEP, SLOTS = "num_logits_to_keep", "cache_position"
_PAST = re.compile(r"past_key_values\.\d+\.")


def positions_of(mask: torch.Tensor) -> torch.Tensor:
    """Count each row's tokens from its first one, as transformers' `generate` does."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


@dataclass(frozen=True)
class PastLayout:
    """Each call takes some new tokens with the cache so far, and returns their logits with a longer cache."""

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]

    @classmethod
    def of(cls, signature: Signature | None) -> Self | None:
        """Return None for any other kind of model."""
        if signature is None or not isinstance(signature.outputs, dict) or LOGITS not in signature.outputs:
            return None
        inputs = signature.specs
        return cls(inputs, signature.outputs) if any(map(_PAST.match, inputs)) else None

    @property
    def past(self) -> list[str]:
        """The names of each layer's keys and then its values, whatever their order in the file."""
        layers = range(sum(bool(_PAST.match(name)) for name in self.inputs) // 2)
        return [f"past_key_values.{layer}.{part}" for layer in layers for part in ("key", "value")]

    @property
    def present(self) -> list[str]:
        return [name.replace("past_key_values", "present") for name in self.past]

    @property
    def vocabulary(self) -> int | None:
        shape = self.outputs[LOGITS].shape
        return shape[-1] if shape and isinstance(shape[-1], int) else None

    @property
    def takes_one_token(self) -> bool:
        """Whether it is only the second half of a pair of files, whose other half reads the prompt."""
        return self.fixed_size(1) == 1

    def fixed_size(self, axis: int) -> int | None:
        """Return the batch size or the number of new tokens, if the file allows only one."""
        shape = self.inputs[IDS].shape
        return size if shape and isinstance(size := shape[axis], int) else None

    @property
    def obstacle(self) -> str:
        """Why the file cannot be stepped through a text, or an empty string if it can."""
        if any(".encoder." in name or name.startswith("encoder_") for name in self.inputs):
            return "it is the decoder of a model that has an encoder too"
        if IDS not in self.inputs:
            return f"it has no input {IDS!r}"
        if unknown := self.inputs.keys() - {IDS, MASK, POSITIONS, BRANCH, KEEP, SLOTS, *self.past}:
            return f"it has the input {min(unknown)!r}, whose values are not known"
        if missing := [*(x for x in self.past if x not in self.inputs), *(set(self.present) - self.outputs.keys())]:
            return f"it has no {min(missing)!r}"
        for name in self.past:
            shape = self.inputs[name].shape or ()
            if [isinstance(size, int) for size in shape[1:]] != [True, False, True]:
                return f"its {name!r} is {self.inputs[name]}, and not [batch, heads, any length, width]"
        return ""

    def require_usable(self, name: str) -> None:
        if self.obstacle:
            raise InputError(f"{name} cannot decode, since {self.obstacle}. Check one call of it, with named inputs.")

    def empty_past(self, batch: int, length: int = 0) -> list[torch.Tensor]:
        specs = [self.inputs[name] for name in self.past]
        return [torch.zeros(batch, int(x.shape[1]), length, int(x.shape[3]), dtype=x.dtype) for x in specs if x.shape]

    def call(self, ids: torch.Tensor, mask: torch.Tensor, past: Sequence[torch.Tensor], keep: int = 0) -> Inputs:
        """Return the file's inputs. The mask spans the past and the ids. `keep` is how many logits are needed."""
        start = mask.shape[1] - ids.shape[1]
        known = {IDS: ids, MASK: mask, POSITIONS: positions_of(mask)[:, start:]}
        known |= {SLOTS: torch.arange(start, mask.shape[1])}
        known |= {BRANCH: torch.tensor(start > 0), KEEP: torch.tensor(keep or ids.shape[1])}
        values = dict(zip(self.past, past, strict=True))
        for name in known.keys() & self.inputs.keys():
            spec, value = self.inputs[name], known[name]
            is_one_number = value.ndim == 0 and spec.shape != ()
            values[name] = (value[None] if is_one_number else value).to(spec.dtype)
        return {name: values[name] for name in self.inputs}

    def first_call(self, ids: torch.Tensor, mask: torch.Tensor | None = None) -> Inputs:
        """Return the inputs that read a prompt."""
        return self.call(ids, torch.ones_like(ids) if mask is None else mask, self.empty_past(len(ids)))

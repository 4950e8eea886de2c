"""A later version of a transformer, as somebody might make it to save time."""

import copy
from typing import Any

from torch import nn

from workbench.core.errors import WorkbenchError
from workbench.loaders.model import Model

__all__ = ["without_a_block"]


def without_a_block(model: Model) -> Model:
    """Return a copy that lacks the block in the middle, with the same tokenizer and task."""
    shorter: Any = copy.copy(model)
    shorter.source = copy.deepcopy(getattr(model, "source", nn.Module()))
    stacks = [part for part in shorter.source.modules() if isinstance(part, nn.ModuleList) and len(part) > 1]
    if not stacks:
        raise WorkbenchError(f"{model.name} has no list of blocks to take one from.")
    blocks = max(stacks, key=len)
    del blocks[len(blocks) // 2]
    return shorter

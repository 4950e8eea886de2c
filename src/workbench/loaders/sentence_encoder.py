"""A sentence-transformers model as its repository defines it: one embedding for each text."""

import re
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import nn

from workbench.core.errors import WorkbenchError
from workbench.loaders.repository import Repository
from workbench.workers import forkserver


class SentenceEncoder(nn.Module):
    """This module takes tensors as an exported file does, where sentence-transformers passes one dict from stage to
    stage.
    """

    def __init__(self, transformer: nn.Module, stages: list[nn.Module], width: int | None = None) -> None:
        super().__init__()
        self.transformer, self.stages, self.width = transformer, nn.Sequential(*stages), width

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        extra = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.transformer(input_ids=input_ids, attention_mask=attention_mask, **extra).last_hidden_state
        embedding = self.stages({"token_embeddings": tokens, "attention_mask": attention_mask})["sentence_embedding"]
        return embedding if self.width is None else embedding[:, : self.width]


def stages_of(repository: Repository) -> list[dict[str, str]]:
    """Return the entries of modules.json, each with its `kind`; none if it holds no more than a transformers model."""
    stages = [x | {"kind": x["type"].rpartition(".")[2]} for x in repository.json("modules.json") or []]
    kinds = [stage["kind"] for stage in stages]
    if kinds in ([], ["Transformer"]):
        return []
    if foreign := [x["type"] for x in stages if not x["type"].startswith("sentence_transformers.")]:
        raise WorkbenchError(f"{repository.name} has a stage {foreign[0]}, whose code is not run. Load it yourself.")
    if kinds[0] != "Transformer" or "Pooling" not in kinds:
        raise WorkbenchError(
            f"{repository.name} has the stages {', '.join(kinds)}. A sentence encoder is loaded only if it has a "
            "Transformer and then Pooling: load this one yourself, and pass the module."
        )
    return stages


def load(repository: Repository, stages: list[dict[str, str]]) -> Any:
    """Load the SentenceTransformer. The files of its first stage must have been fetched."""
    forkserver.get_ready("sentence_transformers")
    from sentence_transformers import SentenceTransformer

    repository.file("config_sentence_transformers.json")
    repository.file(str(PurePosixPath(stages[0]["path"], "sentence_bert_config.json")))
    for stage in (stage for stage in stages[1:] if stage["kind"] != "Normalize"):
        repository.required(f"{stage['path']}/config.json")
        repository.fetch(rf"{re.escape(stage['path'])}/.*")
    settings = {"local_files_only": True, "trust_remote_code": False, "model_kwargs": {"dtype": torch.float32}}
    pipeline = SentenceTransformer(str(repository.folder), device="cpu", **settings)
    if pipeline.default_prompt_name and not all(getattr(stage, "include_prompt", True) for stage in pipeline):
        raise WorkbenchError(f"{repository.name} leaves its prompt out of the pooling, which is not supported.")
    return pipeline

"""Models on the Hugging Face hub, or in a folder of the same layout: timm, transformers and ONNX."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench import forkserver, progress
from workbench.errors import Unavailable, WorkbenchError, one_line
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.loaders.python import TorchModel
from workbench.signature import ANY_SIZE, Spec

_TEXT = Spec(torch.int64, ("batch", "sequence"))
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json")


class _Repository:
    def __init__(self, name: str | Path) -> None:
        self.name, self.local = str(name), isinstance(name, Path)
        self.reached = False  # one of its files has been read

    def file(self, name: str) -> Path | None:
        if self.local:
            return path if (path := Path(self.name) / name).exists() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            path, self.reached = Path(hf_hub_download(self.name, name)), True
            return path
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if self.reached or try_to_load_from_cache(self.name, name) is not None:
                return None  # offline, with the rest of the model in the hub's cache
            raise Unavailable(f"hf://{self.name} cannot be downloaded: no network, or no access to it.") from error

    def json(self, name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.file(name)) else None


def load_hub(name: str) -> Model:
    """`owner/name`, or `owner/name/path/model.onnx` for one file of it."""
    owner, _, rest = name.strip("/").partition("/")
    repository, _, file = rest.partition("/")
    if not repository:
        raise WorkbenchError(f"A hub name looks like hf://owner/name, not hf://{name}.")
    return _load(_Repository(f"{owner}/{repository}"), file)


def load_folder(path: Path) -> Model:
    if not (path / "config.json").exists():
        raise WorkbenchError(f"{path} is a folder without a Hugging Face config.json. Name a model file in it.")
    return _load(_Repository(path), "")


def _load(repository: _Repository, file: str) -> Model:
    try:
        with progress.captured(), torch.random.fork_rng(devices=[]):
            model = _onnx(repository, [file]) if file else None
            config = repository.json("config.json") or {}
            if not model and any(map(repository.file, _WEIGHTS)):
                model = _timm(repository) if "pretrained_cfg" in config else _transformers(repository, config)
            model = model or _onnx(repository, ["onnx/model.onnx", "model.onnx"])
            if "vocab_size" in config and any(map(repository.file, _VOCABULARIES)):
                from transformers import AutoTokenizer

                model.tokenizer = AutoTokenizer.from_pretrained(repository.name)
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"Cannot load {repository.name}: {one_line(error)}") from error
    model.name = repository.name
    return model


def _onnx(repository: _Repository, candidates: list[str]) -> Model:
    for name in candidates:
        if path := repository.file(name):
            for sidecar in (f"{name}_data", f"{name}.data"):
                repository.file(sidecar)
            return OnnxModel(path)
    raise WorkbenchError(f"Found neither torch weights nor {candidates[0]} in {repository.name}. Check the name.")


def _timm(repository: _Repository) -> Model:
    forkserver.get_ready("timm")  # workers need it too, and it takes seconds to import
    import timm

    module = timm.create_model(f"{'local-dir' if repository.local else 'hf-hub'}:{repository.name}", pretrained=True)
    config = timm.data.resolve_model_data_config(module)
    model = TorchModel(module.eval())
    model.preprocess = timm.data.create_transform(**config)
    model.hints = {model.names[0]: Spec(torch.float32, ("batch", *config["input_size"]))}
    return model


def _transformers(repository: _Repository, config: dict[str, Any]) -> Model:
    forkserver.get_ready("transformers.modeling_utils")
    import transformers

    stages = {stage["type"].rpartition(".")[2]: stage["path"] for stage in repository.json("modules.json") or []}
    # A sentence encoder's config may still name the head that it was pretrained with.
    named = [] if "Pooling" in stages else config.get("architectures")
    architecture = getattr(transformers, (named or ["AutoModel"])[0], transformers.AutoModel)
    module = architecture.from_pretrained(repository.name, dtype=torch.float32).eval()
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # one forward pass is checked, not generation
    hints = hints_for(module)
    if stages.keys() - {"Normalize"} == {"Transformer", "Pooling"}:
        pooling = repository.json(f"{stages['Pooling']}/config.json") or {}
        modes = [key for key, value in pooling.items() if key.startswith("pooling_mode") and value]
        if modes in (["pooling_mode_mean_tokens"], ["pooling_mode_cls_token"]):
            module = SentenceEncoder(module, mean="mean" in modes[0], normalise="Normalize" in stages).eval()
    model = TorchModel(module)
    model.hints = hints
    if "pixel_values" in hints and repository.file("preprocessor_config.json"):
        processor = transformers.AutoImageProcessor.from_pretrained(repository.name)
        model.preprocess = lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]
    return model


def hints_for(module: Any) -> dict[str, Spec | None]:
    """The inputs that a transformers model needs."""
    config, main = module.config, module.main_input_name
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", 224)
    size = size if isinstance(size, list | tuple) else (size, size)
    pixels = Spec(torch.float32, ("batch", getattr(vision, "num_channels", 3), *size))
    known: dict[str, dict[str, Spec | None]] = {
        "input_ids": {"input_ids": _TEXT, "attention_mask": _TEXT},
        "pixel_values": {main: pixels},
        "input_values": {main: Spec(torch.float32, ("batch", 16000))},
        "input_features": {main: Spec(torch.float32, ("batch", getattr(config, "num_mel_bins", 80), 3000))},
    }
    hints = known.get(main, {main: None})
    if hasattr(config, "vision_config") and hasattr(config, "text_config") and not module.can_generate():
        hints |= {"pixel_values": pixels}  # it matches texts with pictures, like CLIP
    if getattr(config, "is_encoder_decoder", False) and module.can_generate():
        hints["decoder_input_ids"] = Spec(torch.int64, ("batch", ANY_SIZE))
    return hints


class SentenceEncoder(nn.Module):
    """A sentence-transformers model as its repository defines it: one pooled embedding for each text."""

    def __init__(self, transformer: nn.Module, *, mean: bool, normalise: bool) -> None:
        super().__init__()
        self.transformer, self.mean, self.normalise = transformer, mean, normalise

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        extra = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.transformer(input_ids=input_ids, attention_mask=attention_mask, **extra).last_hidden_state
        mask = attention_mask[..., None].to(tokens.dtype)
        pooled = (tokens * mask).sum(1) / mask.sum(1).clamp(min=1) if self.mean else tokens[:, 0]
        return nn.functional.normalize(pooled, dim=-1) if self.normalise else pooled

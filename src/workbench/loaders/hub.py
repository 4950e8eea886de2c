"""Models on the Hugging Face hub, or in a folder of the same layout: timm, transformers, ONNX and GGUF."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from workbench.core import files, progress
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.precisions import FP32, float_precision
from workbench.core.signature import ANY_SIZE, Spec
from workbench.core.tasks import task_of
from workbench.loaders import sentence_encoder
from workbench.loaders.identify import identify
from workbench.loaders.missing_weights import runs_without
from workbench.loaders.model import Model
from workbench.loaders.onnx_file import OnnxModel
from workbench.loaders.python import TorchModel
from workbench.loaders.repository import Repository, on_the_hub
from workbench.loaders.tasks import task_and_classes
from workbench.workers import forkserver

_TEXT = Spec(torch.int64, ("batch", "sequence"))
_MOST_TO_CAST = 2e9  # bytes; a larger checkpoint stays in its own type until a trial needs another
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
_PREPROCESSING = r"[^/]*(token|vocab|merges|piece|bpe|\.spm|chat_template|processor_config|generation_config)[^/]*"


def load_hub(name: str) -> Model:
    """`owner/name`, with `@revision` to pin one, and `/path/model.onnx` for one file of it."""
    with _loading(f"hf://{name}"):
        return _load(*on_the_hub(name))


def load_folder(path: Path) -> Model:
    if not any((path / name).exists() for name in ("config.json", "modules.json")):
        raise WorkbenchError(f"{path} is a folder without a Hugging Face config.json. Name a model file in it.")
    with _loading(str(path)):
        return _load(Repository(path), "")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with progress.captured(), torch.random.fork_rng(devices=[]):
            yield
    except WorkbenchError:
        raise
    except Exception as error:
        raise WorkbenchError(f"Cannot load {name}: {one_line(error)}") from error


def _load(repository: Repository, file: str) -> Model:
    if file.lower().endswith(".gguf"):
        return _gguf(repository, file)
    config = repository.json("config.json") or {}
    stages = [] if file or "pretrained_cfg" in config else sentence_encoder.stages_of(repository)
    inside = f"{stages[0]['path']}/".lstrip("/") if stages else ""
    repository.fetch(re.escape(inside) + _PREPROCESSING)
    weights = None if file else _fetch_weights(repository, inside)
    model: Model
    if not weights:
        file = file or next(filter(repository.file, ["onnx/model.onnx"]), "model.onnx")
        model = _onnx(repository, file)
    elif stages:
        model = _sentence_encoder(repository, stages, inside)
    else:
        model = _timm(repository) if "pretrained_cfg" in config else _transformers(repository, config)
    if not stages or not weights:
        _add_preprocessing(model, repository, config)
    if not model.task:
        model.task, model.class_names = task_and_classes(config)
    model.name = f"{repository.name}/{file}" if file else repository.name
    model.origin = repository.origin(weights or file)
    return model


def _fetch_weights(repository: Repository, inside: str) -> str | None:
    """Return the name of the torch checkpoint, if there is one."""
    name = next(filter(repository.file, (inside + name for name in _WEIGHTS)), None)
    if name and name.endswith(".json"):
        for shard in sorted(set(repository.json(name)["weight_map"].values())):
            repository.required(inside + shard)
    return name


def _onnx(repository: Repository, name: str) -> Model:
    if not (path := repository.file(name)):
        raise WorkbenchError(f"Found neither torch weights nor {name} in {repository.name}. Check the name.")
    return OnnxModel(path, fetch=lambda sidecar: repository.file(str(PurePosixPath(name).parent / sidecar)))


def _gguf(repository: Repository, name: str) -> Model:
    """The file has its own tokenizer and settings, so nothing else of the repository counts."""
    names = [name]
    if split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name):
        names = [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)] or names
    first, *_ = [files.existing(repository.required(part)) for part in names]
    model = identify(first).read(first)
    model.name, model.origin = f"{repository.name}/{name}", repository.origin(name)
    return model


def _timm(repository: Repository) -> Model:
    forkserver.get_ready("timm")  # workers need it too, and it takes seconds to import
    import timm

    module = timm.create_model(f"{repository.timm_prefix}:{repository.name}", pretrained=True)
    model = TorchModel(module.eval())
    model.hints = {model.names[0]: Spec(torch.float32, ("batch", *module.pretrained_cfg["input_size"]))}
    return model


def _transformers(repository: Repository, config: dict[str, Any]) -> Model:
    forkserver.get_ready("transformers.modeling_utils")
    import transformers

    named = (config.get("architectures") or ["AutoModel"])[0]
    if config.get("auto_map") and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise WorkbenchError(f"{repository.name} needs its own code for {named}, which is not run. Load it yourself.")
    module, unread = _pretrained(getattr(transformers, named, transformers.AutoModel), repository)
    if unread and not hasattr(transformers, named):
        raise WorkbenchError(
            f"{repository.name} is a {named}, which transformers does not have, and a plain {type(module).__name__} "
            f"would lose its weights {_some(unread)}. Load it yourself, and pass the module."
        )
    model = TorchModel(module)
    model.hints = hints_for(module)
    model.checkpoint_precision = (float_precision(config.get("dtype") or config.get("torch_dtype")) or FP32).name
    return model


def _pretrained(architecture: Any, repository: Repository, inside: str = "") -> tuple[Any, list[str]]:
    """Return a transformers module, and the checkpoint's weights that it has no place for."""
    large = sum(file.stat().st_size for file in (repository.folder / inside).glob("*.safetensors")) > _MOST_TO_CAST
    settings = {"dtype": "auto" if large else torch.float32, "output_loading_info": True, "trust_remote_code": False}
    with _without_bars():
        module, loaded = architecture.from_pretrained(repository.folder / inside, **settings)
    missing = sorted(loaded["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):  # BERT's is optional, and often not saved
        module.pooler, missing = None, []
    for part in module.modules():
        if hasattr(getattr(part, "config", None), "use_cache"):
            part.config.use_cache = False  # for one forward pass; decoding brings its own cache
        if hasattr(part, "name_or_path"):  # or the fingerprint would depend on where the hub's cache is
            part.name_or_path = part.config.name_or_path = repository.name
    if missing and not runs_without(module.eval(), missing, hints_for(module)):
        raise WorkbenchError(
            f"The checkpoint of {repository.name} lacks weights that a {type(module).__name__} needs, which would "
            f"be filled at random: {_some(missing)}."
        )
    return module.eval(), sorted(loaded["unexpected_keys"])


@contextmanager
def _without_bars() -> Iterator[None]:
    """transformers draws a bar for reading weights from the disk, which in a notebook is a widget that stays."""
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _some(names: list[str]) -> str:
    first = ", ".join(names[:3])
    return f"{first} and {len(names) - 3} more" if len(names) > 3 else first


def _sentence_encoder(repository: Repository, stages: list[dict[str, str]], inside: str) -> Model:
    repository.required(f"{inside}config.json")
    with _without_bars():
        pipeline = sentence_encoder.load(repository, stages)
    first, *later = pipeline
    transformer, _ = _pretrained(type(first.auto_model), repository, inside)  # again, to learn what it lacks
    model = TorchModel(sentence_encoder.SentenceEncoder(transformer, later, pipeline.truncate_dim).eval())
    model.hints = {"input_ids": _TEXT, "attention_mask": _TEXT}
    model.task = task_of({"architectures": ["SentenceTransformer"]})
    model.tokenizer, model.prompt = pipeline.tokenizer, pipeline.prompts.get(pipeline.default_prompt_name) or ""
    model.tokenizer.model_max_length = pipeline.max_seq_length
    return model


def add_saved_preprocessing(model: Model, folder: Path, timm_settings: dict[str, Any] | None) -> None:
    """Give an engine the preprocessing that was saved beside it in a bundle."""
    config: dict[str, Any] = {"vocab_size": None}  # There is no config, and a tokenizer's files speak for themselves.
    with _loading(str(folder)):
        _add_preprocessing(
            model, Repository(folder), config | ({"pretrained_cfg": timm_settings} if timm_settings else {})
        )


def _add_preprocessing(model: Model, repository: Repository, config: dict[str, Any]) -> None:
    """Give the model the tokenizer and the picture processor that the repository has, for a model that takes their
    outputs.
    """
    specs = model.signature.specs if model.signature else model.hints
    ranks = {len(spec.shape) for spec in specs.values() if spec and spec.shape}
    if "pretrained_cfg" in config:
        import timm

        settings = model.processor = timm.data.resolve_data_config(pretrained_cfg=config["pretrained_cfg"])
        model.preprocess = timm.data.create_transform(**settings)
    elif ("pixel_values" in specs or len(specs) == 1 and ranks == {4}) and any(map(repository.file, _PROCESSORS)):
        from transformers import AutoImageProcessor

        processor = model.processor = AutoImageProcessor.from_pretrained(repository.folder, trust_remote_code=False)
        model.preprocess = lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]
        if "pixel_mask" in processor.model_input_names and "pixel_mask" in model.names:
            model.preprocess_together = lambda pictures: dict(processor(pictures, return_tensors="pt"))
    elif specs.keys() & {"input_features", "input_values"} and any(map(repository.file, _PROCESSORS)):
        from transformers import AutoFeatureExtractor

        model.feature_extractor = AutoFeatureExtractor.from_pretrained(repository.folder, trust_remote_code=False)
    if "vocab_size" in config | (config.get("text_config") or {}) and any(map(repository.file, _VOCABULARIES)):
        from transformers import AutoTokenizer

        repository.file("tokenizer_config.json")  # without it, the tokenizer would quietly be another one
        model.tokenizer = AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False)


def hints_for(module: Any) -> dict[str, Spec | None]:
    """Return the inputs that a transformers model needs."""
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
        hints |= {"pixel_values": pixels}  # The model matches texts with pictures, like CLIP.
    if getattr(config, "is_encoder_decoder", False) and module.can_generate():
        hints["decoder_input_ids"] = Spec(torch.int64, ("batch", ANY_SIZE))
    return hints

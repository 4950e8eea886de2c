"""What decoding needs to know of a language model, and the file that keeps it beside a saved engine."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workbench.core import cache, files, privacy, progress
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.loaders.generation import GenerationSettings, folder_with_config, settings_of
from workbench.loaders.model import FileModel, Model
from workbench.loaders.python import TorchModel

_FORMAT, _VERSION = "inference-workbench decoding settings", 2
_PARTS = {"tokenizer": "AutoTokenizer", "feature_extractor": "AutoFeatureExtractor"}


def generation_settings_of(model: Model) -> GenerationSettings:
    if saved := saved_settings(model):
        return GenerationSettings(**saved["rules"])
    if model.generation:
        return model.generation
    if model.past and not model.is_python:
        model.past.require_usable(model.name)
        raise InputError(
            f"{model.name} does not say how it generates. "
            "Make the prompts for its original, and pass that as reference=."
        )
    module: Any = model.source if isinstance(model, TorchModel) else None
    if not hasattr(module, "can_generate") or not module.can_generate():
        raise InputError(
            f"{model.name} cannot generate. Prompts are for a transformers language model with its head, such as "
            "AutoModelForCausalLM gives, or for an engine that the workbench built from prompts."
        )
    return settings_of(module)


def part_of(model: Model, part: str) -> Any:
    """Return the model's "tokenizer" or "feature_extractor": the one that it was given or saved with, or else its
    repository's.
    """
    if (found := getattr(model, part)) is not None:
        return found
    if model.holds_tokenizer:
        return model.own_tokenizer if part == "tokenizer" else None
    import transformers

    read = getattr(transformers, _PARTS[part]).from_pretrained
    if texts := saved_settings(model).get(part):
        with cache.Scratch() as folder:
            for name, text in texts.items():
                (folder / Path(name).name).write_text(text, encoding="utf-8")
            return read(folder, trust_remote_code=False)
    beside = folder_with_config(model.path) if isinstance(model, FileModel) and model.is_language_file else None
    if origin := str(beside or "") or getattr(getattr(model, "source", None), "name_or_path", ""):
        with contextlib.suppress(OSError, ValueError), progress.captured():
            found = read(origin, local_files_only=True, trust_remote_code=False)
    # Without its files, transformers makes an empty tokenizer.
    return None if getattr(found, "vocab_size", 100) < 10 else found


def settings_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.decoding.json")


def encoder_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.stem}.encoder{engine.suffix}")


def save_settings(engine: Path, generation: GenerationSettings, parts: dict[str, Any], **more: Any) -> None:
    """Write the settings beside an engine, with a digest that tells whether it is still the same file."""
    content = {"format": _FORMAT, "version": _VERSION, "engine": cache.file_digest(engine), "rules": asdict(generation)}
    for name, part in ((name, part) for name, part in parts.items() if part is not None):
        with cache.Scratch() as folder:
            part.save_pretrained(folder)
            privacy.forget_origin(folder)
            content[name] = {x.name: _text_of(x) for x in folder.iterdir() if x.suffix in (".json", ".jinja", ".txt")}
    settings_path(engine).write_text(json.dumps(content | more, ensure_ascii=False), encoding="utf-8")


def _text_of(path: Path) -> str:
    """Indentation is more than half of a tokenizer's JSON, which takes megabytes."""
    text = path.read_text("utf-8")
    return json.dumps(json.loads(text), separators=(",", ":"), ensure_ascii=False) if path.suffix == ".json" else text


def saved_settings(model: Model) -> dict[str, Any]:
    """Return the saved decoding settings, which are empty unless the model is a saved engine that decodes."""
    if not model.read_from or not (path := settings_path(engine := Path(model.read_from[0]))).is_file():
        return {}
    version, content = files.read_json(path, _FORMAT, _VERSION)
    try:
        if version == 1:
            content["rules"] = _from_version_1(**content["rules"])
        GenerationSettings(**content["rules"])
        return content if content["engine"] == cache.file_digest(engine) else {}
    except (TypeError, KeyError) as error:
        raise WorkbenchError(f"{path} is damaged: {one_line(error)}") from None


def _from_version_1(suppress: list[int], suppress_first: list[int], **others: Any) -> dict[str, Any]:
    return others | {"config": {"suppress_tokens": suppress or None, "begin_suppress_tokens": suppress_first or None}}

"""What decoding needs to know of a language model, and the file that keeps it beside a saved engine."""

import contextlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import cache, files, progress
from workbench.core.errors import InputError, WorkbenchError, one_line
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel

_FORMAT, _VERSION = "inference-workbench decoding settings", 1
_PARTS = {"tokenizer": "AutoTokenizer", "feature_extractor": "AutoFeatureExtractor"}


@dataclass
class Rules:
    """Of greedy search."""

    vocabulary: int
    context: int | None  # the decoder's positions
    stop: list[int]
    start: int | None = None  # an encoder-decoder's first token
    encoder_context: int | None = None
    lead_in: list[list[int]] = field(default_factory=list)  # the tokens allowed in each step before the text
    suppress: list[int] = field(default_factory=list)
    suppress_first: list[int] = field(default_factory=list)

    @property
    def has_encoder(self) -> bool:
        return self.start is not None

    def until_stop(self, tokens: list[int]) -> list[int]:
        """With the token that ends the text."""
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in self.stop), None)]


def rules_of(model: Model) -> Rules:
    if saved := saved_settings(model):
        return Rules(**saved["rules"])
    module: Any = model.source if isinstance(model, TorchModel) else None
    if not hasattr(module, "can_generate") or not module.can_generate():
        raise InputError(
            f"{model.name} cannot generate. Prompts are for a transformers language model with its head, such as "
            "AutoModelForCausalLM gives, or for an engine that the workbench built from prompts."
        )
    config, settings = module.config.get_text_config(), module.generation_config
    stop = settings.eos_token_id
    rules = Rules(
        config.vocab_size,
        getattr(config, "max_position_embeddings", None),
        stop if isinstance(stop, list) else [stop] * (stop is not None),
    )
    rules.suppress, rules.suppress_first = (
        list(settings.suppress_tokens or ()),
        list(settings.begin_suppress_tokens or ()),
    )
    if module.config.is_encoder_decoder:
        starts = settings.decoder_start_token_id, settings.bos_token_id, settings.pad_token_id, 0
        rules.start, rules.lead_in = next(x for x in starts if x is not None), _lead_in(settings)
        rules.encoder_context = rules.context or getattr(config, "n_positions", None)
        rules.context = getattr(config, "max_target_positions", rules.context)
    return rules


def _lead_in(settings: Any) -> list[list[int]]:
    """A speech model first names the language, and is then told its task."""
    steps = [[settings.forced_bos_token_id]]
    if languages := getattr(settings, "lang_to_id", None):
        named = languages.get(f"<|{getattr(settings, 'language', None)}|>")
        steps += [[named] if named else sorted(languages.values())]
        steps += [[settings.task_to_id[getattr(settings, "task", None) or "transcribe"]]]
    steps += [[getattr(settings, "no_timestamps_token_id", None)]]
    return [allowed for allowed in steps if None not in allowed]


def part_of(model: Model, part: str) -> Any:
    """Its "tokenizer" or "feature_extractor": the one that it was given or saved with, or else its repository's."""
    if (found := getattr(model, part)) is not None:
        return found
    import transformers

    read = getattr(transformers, _PARTS[part]).from_pretrained
    if texts := saved_settings(model).get(part):
        with cache.Scratch() as folder:
            for name, text in texts.items():
                (folder / Path(name).name).write_text(text, encoding="utf-8")
            return read(folder, trust_remote_code=False)
    if origin := getattr(getattr(model, "source", None), "name_or_path", ""):
        with contextlib.suppress(OSError, ValueError), progress.captured():
            found = read(origin, local_files_only=True, trust_remote_code=False)
    # Without its files, transformers makes an empty tokenizer.
    return None if getattr(found, "vocab_size", 100) < 10 else found


def settings_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.decoding.json")


def encoder_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.stem}.encoder{engine.suffix}")


def save_settings(engine: Path, rules: Rules, parts: dict[str, Any], **more: Any) -> None:
    """The digest tells whether the file beside them is still that engine."""
    content = {"format": _FORMAT, "version": _VERSION, "engine": cache.file_digest(engine), "rules": asdict(rules)}
    for name, part in ((name, part) for name, part in parts.items() if part is not None):
        with cache.Scratch() as folder:
            part.save_pretrained(folder)
            content[name] = {
                x.name: x.read_text("utf-8") for x in folder.iterdir() if x.suffix in (".json", ".jinja", ".txt")
            }
    settings_path(engine).write_text(json.dumps(content | more), encoding="utf-8")


def saved_settings(model: Model) -> dict[str, Any]:
    """Empty unless the model is a saved engine that decodes."""
    if not model.read_from or not (path := settings_path(engine := Path(model.read_from[0]))).is_file():
        return {}
    _, content = files.read_json(path, _FORMAT, _VERSION)
    try:
        Rules(**content["rules"])
        return content if content["engine"] == cache.file_digest(engine) else {}
    except (TypeError, KeyError) as error:
        raise WorkbenchError(f"{path} is damaged: {one_line(error)}") from None

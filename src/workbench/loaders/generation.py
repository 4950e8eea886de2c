"""A model's rules of generation as plain data, which a saved engine can keep."""

import contextlib
import copy
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from workbench.core.errors import InputError, one_line

# The search is greedy, with a cache of our own, for `new_tokens` steps. These settings would choose another one.
_OF_THE_SEARCH = """
    do_sample temperature top_k top_p top_h min_p typical_p epsilon_cutoff eta_cutoff num_return_sequences
    num_beams num_beam_groups diversity_penalty length_penalty early_stopping penalty_alpha max_length max_new_tokens
    cache_implementation cache_config compile_config continuous_batching_config transformers_version
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
""".split()  # noqa: SIM905
# These need a second pass, a clock or a state. Each is given with the value that turns it off.
_NOT_FOLLOWED = {
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
    "constraints": None,
    "force_words_ids": None,
    "dola_layers": None,
    "return_timestamps": False,
    "no_speech_threshold": None,
}
_DETECTED = -1  # stands for the language that a speech model is left to detect


@dataclass
class GenerationSettings:
    vocabulary: int
    context: int | None  # the decoder's positions
    stop: list[int]
    start: int | None = None  # an encoder-decoder's first token
    encoder_context: int | None = None
    lead_in: list[list[int]] = field(default_factory=list)  # the tokens allowed in each step before the text
    config: dict[str, Any] = field(default_factory=dict)  # the arguments of transformers' GenerationConfig
    table_changes: list[int] = field(default_factory=list)  # lengths beyond which all positions are encoded anew
    usual_search: str = ""  # what the model's own settings ask for, if it is not greedy search

    @property
    def has_encoder(self) -> bool:
        return self.start is not None

    def most_steps(self, prompt_length: int) -> int | None:
        """Return how many tokens can follow a prompt. The last one is never fed, so it takes no position."""
        ends = [end for end in (self.context, *self.table_changes) if end and end >= prompt_length]
        return min(ends) - prompt_length + 1 if ends else None


def settings_of(module: Any) -> GenerationSettings:
    """Read the settings from a transformers model that can generate."""
    config, given = module.config.get_text_config(), module.generation_config
    _refuse_what_cannot_be_followed(given)
    stop = [] if given.eos_token_id is None else torch.as_tensor(given.eos_token_id).flatten().tolist()
    settings = GenerationSettings(config.vocab_size, getattr(config, "max_position_embeddings", None), stop)
    settings.config, settings.table_changes = _arguments(given), _table_changes(config)
    if (given.num_beams or 1) > 1:
        settings.usual_search = "beam search"
    elif given.do_sample:
        settings.usual_search = "sampling"
    if module.config.is_encoder_decoder:
        starts = given.decoder_start_token_id, given.bos_token_id, given.pad_token_id, 0
        settings.start, settings.lead_in = next(x for x in starts if x is not None), _lead_in(module)
        settings.encoder_context = settings.context or getattr(config, "n_positions", None)
        settings.context = getattr(config, "max_target_positions", settings.context)
    return settings


def settings_beside(file: Path, vocabulary: int | None) -> GenerationSettings | None:
    """Read the settings that optimum leaves beside a decoder's file, or in the folder above. It may have none."""
    if folder := folder_with_config(file):
        from transformers import AutoConfig, GenerationConfig

        with contextlib.suppress(OSError, ValueError, AttributeError, InputError):  # It may be another model's.
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            has_own = (folder / "generation_config.json").exists()
            given = GenerationConfig.from_pretrained(folder) if has_own else GenerationConfig.from_model_config(config)
            if not config.is_encoder_decoder and vocabulary in (None, config.get_text_config().vocab_size):
                return settings_of(SimpleNamespace(config=config, generation_config=given))
    return GenerationSettings(vocabulary, None, []) if vocabulary else None


def folder_with_config(file: Path) -> Path | None:
    folders = [file.parent, file.parent.parent] if file.parent.name == "onnx" else [file.parent]
    return next((folder for folder in folders if (folder / "config.json").is_file()), None)


def is_whisper(module: Any) -> bool:
    return hasattr(module, "_retrieve_init_tokens")


def _refuse_what_cannot_be_followed(given: Any) -> None:
    for name, off in _NOT_FOLLOWED.items():
        if getattr(given, name, None) not in (None, off):
            raise InputError(
                f"The model's generation config sets {name}, which the workbench's engines cannot follow. "
                f"To go on without it, set model.generation_config.{name} = None."
            )


def _arguments(given: Any) -> dict[str, Any]:
    from transformers import GenerationConfig

    names = [name for name in vars(GenerationConfig()) if name not in _OF_THE_SEARCH and not name.startswith("_")]
    found = {name: copy.deepcopy(value) for name in names if (value := getattr(given, name, None)) is not None}
    if isinstance(biases := found.get("sequence_bias"), dict):  # JSON has no tuples for keys
        found["sequence_bias"] = [[list(tokens), bias] for tokens, bias in biases.items()]
    return found


def _table_changes(config: Any) -> list[int]:
    """LongRoPE has one table of positions for short texts, and another for long ones."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(x for x in rope.values() if isinstance(x, dict))]  # each type of layer may have its own
    return sorted({x["original_max_position_embeddings"] for x in kinds if x.get("rope_type") == "longrope"})


def _lead_in(module: Any) -> list[list[int]]:
    """Ask Whisper for the tokens of its language and task. It is not run: each engine detects the language itself."""
    if not is_whisper(module):
        return []
    given = copy.deepcopy(module.generation_config)
    given.return_timestamps = False
    stand_in = SimpleNamespace(device="cpu", detect_language=lambda **_: torch.tensor([_DETECTED]))
    try:
        [tokens] = type(module)._retrieve_init_tokens(stand_in, None, 1, given, module.config, 0, {}).tolist()
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"transformers refuses the model's language or task: {one_line(error)}") from None
    return [sorted(given.lang_to_id.values()) if token == _DETECTED else [token] for token in tokens[1:]]

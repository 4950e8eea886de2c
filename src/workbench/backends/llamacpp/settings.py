"""The settings that a GGUF file needs for a transformers configuration, and where a file's own depart from them."""

import math
from typing import Any

import gguf
import numpy as np

from workbench.backends.decoding.file_check import Difference, LanguageOriginal
from workbench.backends.llamacpp.entries import ARCHITECTURE, STOP_KEYS, TOKENS, Entries
from workbench.backends.llamacpp.gguf_file import GgufModel
from workbench.backends.llamacpp.gguf_writer import NewTensor
from workbench.backends.llamacpp.runtime import LlamaModel
from workbench.backends.llamacpp.vocabulary import CONTROL, TOKEN_TYPES, stop_entries
from workbench.core.codes import Code

FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # llama.cpp's name for each
ROPE_FACTORS = "rope_freqs.weight"  # a tensor by which llama.cpp divides the rotary frequencies
ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_FROM_CONFIG = {
    "block_count": ("num_hidden_layers",),
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("intermediate_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_epsilon", "layer_norm_eps"),
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_used_count": ("num_experts_per_tok",),
}
# Converters of other architectures count these in their own ways, and llama.cpp checks them against the tensors.
_ONLY_IN_FAMILIES = ("block_count", "feed_forward_length", "attention.head_count_kv")
# What llama.cpp takes for a setting that a file leaves out.
_DEFAULTS = {"rope.freq_base": 10000.0, "rope.scaling.factor": 1.0, "attention.causal": True}


def family_of(config: Any) -> str | None:
    return FAMILIES.get(getattr(config, "model_type", ""))


def rope_of(config: Any) -> dict[str, Any]:
    """Return the rotary settings, unless each type of layer has its own."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope if "rope_theta" in rope else {}


def settings_for(config: Any) -> Entries:
    """Return the settings by their keys, without the architecture's prefix."""
    found: Entries = {}
    for key, names in _FROM_CONFIG.items():
        if values := [x for name in names if isinstance(x := getattr(config, name, None), int | float)]:
            found[key] = float(values[0]) if key.endswith(("epsilon", "softcapping")) else values[0]
    if rope := rope_of(config):
        found["rope.freq_base"] = float(rope["rope_theta"])
        if (kind := rope.get("rope_type", "default")) in ROPE_TYPES:
            is_scaled = kind in ("linear", "yarn")
            found["rope.scaling.factor"] = float(rope["factor"]) if is_scaled else 1.0
            found |= {"rope.scaling.type": kind} if is_scaled else {}
        if kind == "yarn":
            found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if family_of(config):
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        found |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), width)
        found |= {"attention.causal": True}
        found.pop("attention.sliding_window", None)  # llama.cpp has no window for these.
    return found


def rope_factors(config: Any) -> NewTensor | None:
    """Llama 3 slows each frequency by a factor of its own."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (rope := rope_of(config)).get("rope_type") != "llama3":
        return None
    scaled = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0].double().numpy()
    factors = (rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled)) / scaled).astype(np.float32)
    return NewTensor("F32", factors.shape, lambda: factors)


def written_settings(config: Any) -> Entries:
    return {key: x for key, x in settings_for(config).items() if key == "rope.freq_base" or x != _DEFAULTS.get(key)}


def _in_effect(file: GgufModel, key: str) -> Any:
    """Return the value that llama.cpp will use, or None if that is not known."""
    if key == "rope.scaling.factor":
        factor = file.setting(key) or file.setting("rope.scale_linear") or 1.0
        return 1.0 if file.setting("rope.scaling.type") == "none" else factor
    if (value := file.setting(key)) is not None:
        return value
    heads, width = file.setting("attention.head_count"), file.setting("embedding_length")
    defaults = _DEFAULTS | {"rope.scaling.type": "linear", "attention.head_count_kv": heads}
    defaults["rope.scaling.original_context_length"] = file.setting("context_length")
    if isinstance(heads, int) and isinstance(width, int) and heads:
        defaults |= dict.fromkeys(("attention.key_length", "attention.value_length"), width // heads)
        defaults["rope.dimension_count"] = file.setting("attention.key_length") or width // heads
    return defaults.get(key)


def _wanted(file: GgufModel, config: Any) -> Entries:
    if isinstance(config, dict):  # The original is a GGUF file too.
        prefix = f"{file.architecture}."
        known = (key.removeprefix(prefix) for key in config if key.startswith(prefix))
        return {key: config[prefix + key] for key in known if key in _FROM_CONFIG or key.startswith("rope.")}
    wanted = settings_for(config)
    return wanted if family_of(config) else {key: x for key, x in wanted.items() if key not in _ONLY_IN_FAMILIES}


def differences(file: GgufModel, config: Any) -> list[Difference]:
    if file.architecture not in gguf.MODEL_ARCH_NAMES.values() and file.setting("block_count") is None:
        return []  # llama.cpp will say that it does not know the architecture.
    found, family = [], family_of(config)
    is_family = family == file.architecture
    if family and not is_family and file.architecture in FAMILIES.values():
        return [_other_architecture(file, family)]
    for key, theirs in _wanted(file, config).items():
        ours, name = _in_effect(file, key), f"{file.architecture}.{key}"
        if isinstance(ours, list) or (ours is None and not is_family) or _are_equal(ours, theirs):
            continue
        given = _text(ours) if file.setting(key) is not None or ours is None else f"left at {_text(ours)}"
        sentence = f"its {name} is {given}, and the original's is {_text(theirs)}"
        changes = {name: theirs}
        if key == "rope.scaling.factor":
            changes[f"{file.architecture}.rope.scale_linear"] = None
            changes[f"{file.architecture}.rope.scaling.type"] = _wanted(file, config).get("rope.scaling.type")
        found.append(Difference(Code.WRONG_SETTING, name, sentence, changes=changes))
    return found + (_rope_factor_differences(file, config) if is_family else [])


def _other_architecture(file: GgufModel, family: str) -> Difference:
    own = {key: value for key, value in file.entries.items() if key.startswith(f"{file.architecture}.")}
    renamed = {family + key.removeprefix(file.architecture): value for key, value in own.items()}
    sentence = f"its {ARCHITECTURE} is {file.architecture!r}, and the original's is {family!r}"
    changes = {ARCHITECTURE: family} | dict.fromkeys(own) | renamed
    return Difference(Code.WRONG_SETTING, ARCHITECTURE, sentence, changes=changes)


def unknown_keys(file: GgufModel, config: Any) -> list[str]:
    """Return the file's settings that no converter would write for this configuration, if its family is known."""
    prefix, known = f"{file.architecture}.", {*settings_for(config), "vocab_size", "rope.scaling.type"}
    own = [key for key in file.entries if key.startswith(prefix)] if family_of(config) else []
    return [key for key in own if key.removeprefix(prefix) not in known]


def _rope_factor_differences(file: GgufModel, config: Any) -> list[Difference]:
    wanted, held = rope_factors(config), file.values(ROPE_FACTORS) if ROPE_FACTORS in file.tensors else None
    ours, theirs = np.ones(1) if held is None else held, wanted.make() if wanted else np.ones(1)
    if (ours.size == theirs.size or 1 in (ours.size, theirs.size)) and np.allclose(ours, theirs, 1e-3):
        return []
    most = f"slows the rotary frequencies by up to {ours.max():.4g}" if held is not None else "is missing"
    sentence = f"its {ROPE_FACTORS} {most}, and the original slows them by up to {theirs.max():.4g}"
    return [Difference(Code.WRONG_SETTING, ROPE_FACTORS, sentence, changes={ROPE_FACTORS: wanted})]


def stop_differences(file: GgufModel, original: LanguageOriginal, loaded: LlamaModel | None) -> list[Difference]:
    """llama.cpp also stops at tokens that it knows by name, so only it can tell that a stop token is missing."""
    tokenizer, generation, tokens = original.reader.tokenizer, original.reader.generation, file.entries.get(TOKENS, ())
    wanted = stop_entries(tokenizer, generation)
    allowed = {*wanted.values(), *generation.stop, *np.ravel(getattr(original.config, "eos_token_id", [])).tolist()}

    def named(token: int) -> str:
        return f"{token} ({tokens[token]!r})" if token < len(tokens) else str(token)

    theirs = " or ".join(map(named, generation.stop))
    for key in STOP_KEYS if generation.stop and tokens else ():
        token = file.entries.get(key)
        is_control = token is not None and token < len(tokens) and _is_control(file, token)
        # Converters also mark the end of a turn, which a base model has a token for and never writes.
        if token is not None and token not in allowed and (key == STOP_KEYS[0] or not is_control):
            sentence = f"its {key} is {named(token)}, and the original stops at {theirs}"
            return [Difference(Code.WRONG_SETTING, key, sentence, changes=wanted)]
    for token in generation.stop if loaded and tokens else ():
        if loaded and token < len(tokens) and not loaded.stops_at(token):
            sentence = f"llama.cpp does not stop at token {named(token)}, where the original ends its texts"
            return [Difference(Code.WRONG_SETTING, STOP_KEYS[0], sentence, changes=wanted)]
    return []


def _is_control(file: GgufModel, token: int) -> bool:
    return file.entries.get(TOKEN_TYPES, ())[token : token + 1] == [CONTROL]


def _are_equal(ours: Any, theirs: Any) -> bool:
    are_numbers = isinstance(ours, int | float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-6) if are_numbers else ours == theirs


def _text(value: Any) -> str:
    return "missing" if value is None else f"{value:.7g}" if isinstance(value, float) else repr(value)

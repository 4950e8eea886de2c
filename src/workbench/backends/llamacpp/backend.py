"""llama.cpp on the CPU. It runs any GGUF file, and the files that are written here from some families of models."""

from typing import Any

from workbench.backends.base import WEIGHTS_ONLY, Backend, require
from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.file_check import FileCheck, LanguageOriginal
from workbench.backends.llamacpp import runtime
from workbench.backends.llamacpp.decoder import LlamaDecoder
from workbench.backends.llamacpp.gguf_file import GGUF, GgufModel
from workbench.core.codes import Code, Note
from workbench.core.errors import Unsupported, WorkbenchError
from workbench.core.precisions import precision_of
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Format, WeightLayer

_WITHOUT_LLAMACPP = (
    "Its vocabulary, chat template and settings were held against the original's. How it splits texts, where it stops, "
    "and its logits were not checked, since that takes llama.cpp."
)


class LlamaCpp(Backend):
    name = "llamacpp"
    precisions = ("fp32", "fp16", "bf16", *WEIGHTS_ONLY, "as_is")
    mixed = ("fp16", "bf16", *WEIGHTS_ONLY)
    devices = ("cpu",)
    formats = ("gguf", "torch")
    only_decodes = True
    file_format = GGUF
    references = {"gguf": "llama.cpp in one pass"}

    @property
    def is_searched(self) -> bool:
        return runtime.is_installed()

    def check(self, model: Model, precision: str, device: str) -> None:
        if isinstance(model, GgufModel) and precision_of(precision).converts:
            raise Unsupported(f"a GGUF file runs as it is. For {precision}, build its original on llamacpp")
        super().check(model, precision, device)
        require("gguf")
        if model.is_python:
            _check_family(model)

    def decoder(self, plan: Plan) -> Decoder:
        from workbench.backends.llamacpp.conversion import written_file

        return LlamaDecoder(plan, plan.model if isinstance(plan.model, GgufModel) else written_file(plan))

    def check_file(self, model: Model, original: LanguageOriginal) -> FileCheck:
        from workbench.backends.llamacpp import chat_template, settings, tokenizer_check

        assert isinstance(model, GgufModel)
        loaded: runtime.LlamaModel | str | None = None
        try:
            loaded = runtime.LlamaModel(model.path, vocabulary_only=True) if runtime.is_installed() else None
        except WorkbenchError as error:
            loaded = str(error)
        found, notes = [], [] if loaded else [_WITHOUT_LLAMACPP]
        if original.reader.tokenizer is None:
            notes.append("The original has no tokenizer, so the file's tokenizer and chat template were not checked.")
        else:
            found += tokenizer_check.differences(model, original, loaded)
            found += chat_template.differences(model.entries, original)
        config = original.config.get_text_config() if hasattr(original.config, "get_text_config") else original.config
        found += settings.differences(model, config)
        found += settings.stop_differences(model, original, None if isinstance(loaded, str) else loaded)
        notes += _notes_on_limits(config)
        return FileCheck(tuple(found), tuple(Note(text, Code.PROMPTS) for text in notes))

    def stored_bytes(self, layer: WeightLayer, to: Format | None) -> float:
        """Each 32 weights have a scale in 16 bits, and at 4 bits an offset too."""
        bits = 32 if to is None or layer.columns % 32 else 8.5 if to.bits == 8 else 5
        return layer.rows * layer.columns * bits / 8

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        return ("workbench.backends.llamacpp.conversion", "workbench.backends.llamacpp.tokenizer_check", "llama_cpp")


def _check_family(model: Model) -> None:
    from workbench.backends.llamacpp.settings import ROPE_TYPES, family_of, rope_of

    config = model.config
    if not family_of(config):
        kind = getattr(config, "model_type", None) or model.name
        raise Unsupported(f"GGUF files are written for Llama, Mistral, Qwen2 and Qwen3 models, and not for {kind}")
    if (activation := config.hidden_act) not in ("silu", "swish"):
        raise Unsupported(f"llama.cpp's {family_of(config)} always uses silu, and this model uses {activation}")
    if (rope := rope_of(config).get("rope_type", "default")) not in ROPE_TYPES:
        raise Unsupported(f"GGUF files are written with {', '.join(ROPE_TYPES)} rotary positions, and not with {rope}")


def _notes_on_limits(config: Any) -> list[str]:
    from workbench.backends.llamacpp.settings import family_of

    window = getattr(config, "sliding_window", None)
    if not (family_of(config) and window and window < config.max_position_embeddings):
        return []
    return [f"The original attends to the last {window:,} tokens and llama.cpp to all, so longer texts will differ."]

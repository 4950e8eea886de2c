"""From a prompt to a model's inputs, and from its tokens back to text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.core.errors import InputError, one_line
from workbench.inputs import audio
from workbench.inputs.prompting.sources import is_conversation, is_text
from workbench.loaders.generation import GenerationSettings
from workbench.loaders.language import generation_settings_of, part_of
from workbench.loaders.model import Model

_MOST_NEW_TOKENS = 2**17  # the cache is made whole at the start, and some models declare no context


@dataclass
class PromptReader:
    generation: GenerationSettings
    tokenizer: Any
    feature_extractor: Any
    chat: bool = False  # a plain text is a user's message
    is_a_files_own: bool = False  # it comes from a language-model file, so it may be as wrong as that file

    @classmethod
    def of(cls, model: Model, tokenizer: Any = None, chat: bool = False) -> "PromptReader":
        generation = generation_settings_of(model)
        extractor = part_of(model, "feature_extractor") if generation.has_encoder else None
        tokenizer = part_of(model, "tokenizer") if tokenizer is None else tokenizer
        if tokenizer is None and generation.config.get("stop_strings"):
            raise InputError("The model's stop_strings need a tokenizer: pass tokenizer= to wb.inputs.prompts.")
        return cls(generation, tokenizer, extractor, chat, model.is_language_file)

    @property
    def takes_sound(self) -> bool:
        return self.feature_extractor is not None

    def read_ahead(self, contents: Sequence[Any]) -> None:
        """A file's own tokenizer runs in a worker, so it gets all the prompts at once."""
        if hasattr(self.tokenizer, "read_ahead"):
            self.tokenizer.read_ahead([self.as_given_to_tokenizer(x) for x in contents if is_text(x)])

    def as_given_to_tokenizer(self, content: Any) -> Any:
        """Return a plain text, or the messages for the chat template."""
        return [{"role": "user", "content": content}] if self.chat and isinstance(content, str) else content

    def encode(self, content: Any, place: str, new_tokens: int) -> torch.Tensor:
        """Return the token ids of a prompt, or the features of a sound."""
        if isinstance(content, Path):
            if self.feature_extractor is None:
                raise InputError(f"{place} is a file, and the model has no feature extractor for sound.")
            encoded = audio.features(content, self.feature_extractor)
        elif torch.is_tensor(content) and content.is_floating_point():
            encoded = content.float().cpu()
        else:
            encoded = self.token_ids(content, place)
        generation, length = self.generation, 0 if encoded.is_floating_point() else len(encoded)
        if generation.has_encoder and length > (generation.encoder_context or length):
            context = generation.encoder_context
            raise InputError(f"{place} has {length:,} tokens, and the model's context is {context:,}.")
        used = 1 + len(generation.lead_in) if generation.has_encoder else length
        if generation.context and used + new_tokens > generation.context:
            raise InputError(
                f"{place} starts with {used:,} tokens. With {new_tokens:,} new ones, that exceeds the model's context "
                f"of {generation.context:,}: shorten it, or lower new_tokens."
            )
        if new_tokens > _MOST_NEW_TOKENS:
            raise InputError(f"new_tokens is at most {_MOST_NEW_TOKENS:,}, not {new_tokens:,}.")
        for change in generation.table_changes:
            if used <= change < used + new_tokens:
                raise InputError(
                    f"{place} starts with {used:,} tokens, and {new_tokens:,} new ones take it beyond {change:,}. "
                    "There the model changes its table of positions (longrope), which a filled cache cannot follow. "
                    "Lower new_tokens, or use a prompt that is longer than that from the start."
                )
        return encoded

    def check_batches(self, lengths: Sequence[int], batch_size: int) -> None:
        """The longest prompt of a batch decides which table of positions all of them get."""
        for change in self.generation.table_changes:
            for start in range(0, len(lengths), batch_size):
                batch = lengths[start : start + batch_size]
                if min(batch) <= change < max(batch):
                    raise InputError(
                        f"Prompts {start} to {start + len(batch) - 1} share a batch, but only some are longer than "
                        f"{change:,} tokens, where the model changes its table of positions (longrope). "
                        "Keep short and long prompts apart, or use batch_size=1."
                    )

    def token_ids(self, content: Any, place: str) -> torch.Tensor:
        if self.feature_extractor is not None:
            raise InputError(f"{place} is no sound file. This model takes WAV or FLAC files.")
        if is_text(content):
            content = self._tokenize(content, place)
        try:
            ids = torch.as_tensor(content).cpu()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{place} is neither a text, a conversation nor token ids.") from None
        if ids.ndim != 1 or not len(ids):
            raise InputError(f"{place} is empty, or is not one row of token ids.")
        if ids.is_floating_point() or ids.min() < 0 or ids.max() >= self.generation.vocabulary:
            raise InputError(f"{place} has tokens outside the model's vocabulary of {self.generation.vocabulary:,}.")
        return ids.long().clone()

    def is_templated(self, content: Any) -> bool:
        return is_conversation(content) or (self.chat and isinstance(content, str))

    def _tokenize(self, content: Any, place: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError("Texts need a tokenizer: pass tokenizer= to wb.inputs.prompts, or give token ids.")
        if not self.is_templated(content):
            return self.tokenizer(content, verbose=False)["input_ids"] if content else []
        if not self.tokenizer.chat_template:
            raise InputError(f"{place} needs a chat template, and this tokenizer has none.")
        messages = self.as_given_to_tokenizer(content)
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        except Exception as error:
            raise InputError(f"The chat template refuses {place}: {one_line(error)}") from None

    def text(self, tokens: list[int]) -> str:
        """Return the text of these tokens, or their ids if there is no tokenizer."""
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def pieces(self, tokens: list[int]) -> list[str]:
        """Return what each token adds to the text. A character of several tokens goes to the last of them."""
        whole = self.text(tokens)
        ends = [0, *(len(os.path.commonprefix([self.text(tokens[:n]), whole])) for n in range(1, len(tokens) + 1))]
        ends = [max(ends[: n + 1]) for n in range(len(ends))]
        return [whole[start:end] for start, end in zip(ends, ends[1:], strict=False)]


def batch_of(encoded: Sequence[torch.Tensor], generation: GenerationSettings) -> dict[str, torch.Tensor]:
    """A decoder's prompts are padded on the left, so that all rows write the cache at one place."""
    if encoded[0].is_floating_point():
        return {"input_features": torch.stack(list(encoded))}
    side = "right" if generation.has_encoder else "left"
    rows = {"input_ids": list(encoded), "attention_mask": list(map(torch.ones_like, encoded))}
    return {name: pad_sequence(x, batch_first=True, padding_side=side) for name, x in rows.items()}

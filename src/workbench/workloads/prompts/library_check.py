"""Hold the reference's continuations against those of the model's own `generate`."""

import os
from typing import Any

import torch

from workbench.core.codes import Code, Note
from workbench.core.errors import one_line
from workbench.core.precisions import Precision
from workbench.inputs.prompting import Prompts
from workbench.inputs.prompting.reader import batch_of
from workbench.judging.divergence import logit_error
from workbench.loaders.generation import is_whisper

_PLAIN_GREEDY_SEARCH = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "cache_implementation": None,
    "return_dict_in_generate": True,
    "output_logits": True,
    "output_scores": True,
}
_ROUNDING = 1e-3  # of the logits' spread, between two ways to compute them in fp32
_HALF_ROUNDING = 0.25


def difference(
    module: Any, prompts: Prompts, number: int, tokens: list[int], logits: torch.Tensor, precision: Precision
) -> Note | None:
    """Say how `generate` departs from the reference's `tokens` and `logits` for one prompt, if it does."""
    try:
        theirs, their_logits, their_scores = _generate(module, prompts, number)
    except Exception as error:  # the model's own code, which may raise anything
        return Note(f"The texts were not checked against the model's generate: {one_line(error)}", Code.PROMPTS)
    limit = _HALF_ROUNDING if precision.reduced else _ROUNDING
    shared = len(os.path.commonprefix([tokens, theirs]))  # type: ignore[list-item]
    first = len(prompts.reader.generation.lead_in)
    ours = logits[first : shared + 1][: len(their_logits)]
    if len(ours) and (off := logit_error(their_logits[: len(ours)], ours).mean()) > limit:
        return _doubt(number, f"its logits are {off:.1%} off the reference's")
    if tokens == theirs:
        return None
    if shared == min(len(tokens), len(theirs)):
        return _doubt(number, f"it writes {len(theirs):,} tokens, and the reference {len(tokens):,}")
    row = logits[shared]
    scores = their_scores[shared - first] if 0 <= shared - first < len(their_scores) else row
    if abs(scores[tokens[shared]] - scores[theirs[shared]]) <= limit * row[row > -1e4].std():
        return None  # a tie, which rounding may break either way
    return _doubt(number, f"it writes token {theirs[shared]} at step {shared}, and the reference {tokens[shared]}")


def _doubt(number: int, how: str) -> Note:
    return Note(
        f"the model's own generate continues prompt {number} in a way that the workbench does not follow: {how}",
        Code.NOT_AS_GENERATE,
    )


def _generate(module: Any, prompts: Prompts, number: int) -> tuple[list[int], torch.Tensor, torch.Tensor]:
    """Return the tokens after the prompt, and the logits of those after any lead-in, before and after the rules."""
    generation, encoded = prompts.reader.generation, prompts.encoded[number]
    given: dict[str, Any] = {
        name: x.to(module.device, module.dtype if x.is_floating_point() else None)
        for name, x in batch_of([encoded], generation).items()
    }
    if "input_ids" in given and module.generation_config.pad_token_id not in encoded.tolist():
        del given["attention_mask"]  # some models take none, and only that token would be taken for padding
    if generation.config.get("stop_strings"):
        given["tokenizer"] = prompts.reader.tokenizer
    if is_whisper(module):
        given["force_unique_generate_call"] = True  # one window of sound, as in an engine
    output = module.generate(**given, **_PLAIN_GREEDY_SEARCH, max_new_tokens=prompts.new_tokens)
    tokens = getattr(output, "sequences", output)[0, 1 if generation.has_encoder else len(encoded) :].tolist()
    return tokens, _by_step(output, "logits"), _by_step(output, "scores")


def _by_step(output: Any, name: str) -> torch.Tensor:
    """The result is empty where a model has a `generate` of its own that returns only tokens."""
    steps = [x.flatten().float().cpu() for x in getattr(output, name, None) or ()]
    return torch.stack(steps) if steps else torch.empty(0)

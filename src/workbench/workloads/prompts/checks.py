"""The test vectors of an engine that decodes: prompts, the reference's tokens, and its logits for them."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from workbench.backends.decoding.decoder import TensorCacheDecoder
from workbench.backends.decoding.generator import Generator
from workbench.core import trees
from workbench.core.disk_list import DiskList
from workbench.inputs.prompting import Prompts
from workbench.inputs.prompting.reader import batch_of
from workbench.loaders.language import encoder_path
from workbench.reports.result import Result
from workbench.workloads.base import Checks
from workbench.workloads.trial import Trial

_PROMPTS, _TOKENS = 2, 16
_OTHER_ROUNDING = 2  # times the divergence here, which another machine's rounding may reach
_FOLLOW = '''def follow(step, prompt, tokens, memory):
    """The logits of each step, when it is `tokens` that are chosen.

    To generate, feed each step's argmax instead, after the rules in SETTINGS["generation_config"].
    """
    mask = np.ones((1, prompt.shape[1] + len(tokens)), np.int64)  # it spans the cache, and is 0 only at left padding
    cache = [np.zeros((1, heads, mask.shape[1], width), SETTINGS["cache_type"]) for heads, width in SETTINGS["cache"]]
    ids, offset = prompt, 0
    for token in tokens:
        wanted = [ids.shape[1] - 1]  # the places of `ids` to give logits for
        logits, *cache = step([ids, mask, np.int64([offset]), np.int64(wanted), *cache, *memory])
        yield logits[0, 0]
        ids, offset = np.int64([[token]]), offset + ids.shape[1]


'''
_CHECK = """def faults(tests):
    step = load(str(HERE / SETTINGS["engine"]), SETTINGS["runtime"])
    encoder = SETTINGS["encoder"] and load(str(HERE / SETTINGS["encoder"]), SETTINGS["encoder_runtime"])
    changed = count = 0
    for number, limit in enumerate(SETTINGS["max_kl"]):
        heard = [tests[name] for name in sorted(tests) if name.startswith(f"prompt{number}_source")]
        memory = encoder(heard) if encoder else []
        logits = follow(step, tests[f"prompt{number}"], tests[f"prompt{number}_tokens"], memory)
        ours, theirs = (np.maximum(np.float64(x), -1e30) for x in (list(logits), tests[f"prompt{number}_logits"]))
        ours, theirs = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (ours, theirs))
        if not (kl := np.mean(np.sum(np.exp(theirs) * (theirs - ours), -1))) <= limit:
            yield f"prompt {number}: the mean KL divergence is {kl:.3g}, where {limit:.3g} is allowed"
        changed, count = changed + int(np.sum(ours.argmax(-1) != theirs.argmax(-1))), count + len(ours)
    if changed > (allowed := SETTINGS["max_changed_tokens"]):
        yield f"the top token changes at {changed} of {count} steps, where {allowed} may"
"""


def save(engine: Generator, prompts: Prompts, wanted: DiskList, trial: Trial, result: Result, path: Path) -> Checks:
    generation, contents, tests, limits = prompts.reader.generation, _save_engine(engine, path), dict[str, Any](), []
    assert result.decoding
    continuations = result.decoding.continuations
    lengths = [min(_TOKENS, len(continuation.kl)) for continuation in continuations]
    longest = sorted(range(len(lengths)), key=lambda item: -lengths[item])[:_PROMPTS]  # a short text tries no cache
    for number, item in enumerate(longest):
        expected, batch = wanted[item], batch_of([prompts.encoded[item]], generation)
        tests[f"prompt{number}"] = (
            np.array([[generation.start]]) if generation.has_encoder else batch["input_ids"].numpy()
        )
        for index, x in enumerate(trees.tensors(batch).values() if generation.has_encoder else ()):
            held = contents.settings["cache_type"] if x.is_floating_point() else np.int64
            tests[f"prompt{number}_source{index}"] = x.numpy().astype(held)
        tests[f"prompt{number}_tokens"] = np.array(expected.tokens[:_TOKENS])
        tests[f"prompt{number}_logits"] = expected.logits[:_TOKENS].float().numpy()
        here = _OTHER_ROUNDING * statistics.fmean(continuations[item].kl[:_TOKENS])
        limits.append(max(here, min(trial.target.max_kl, result.metrics["kl"].max_drop or 0)))
    np.savez_compressed(path.with_name("tests.npz"), **tests)
    encoder = encoder_path(path).name if generation.has_encoder else None
    contents.settings |= {"engine": path.name, "encoder": encoder, "max_kl": limits, "stop_tokens": generation.stop}
    contents.settings["longest_text"] = max(len(prompts.encoded[item]) for item in longest) + _TOKENS
    contents.settings |= {"generation_config": generation.config, "lead_in": generation.lead_in}
    contents.settings["max_changed_tokens"] = _allowed_changes(result, sum(lengths[item] for item in longest))
    return contents


def _allowed_changes(result: Result, steps: int) -> int:
    """Where many tokens are about as likely, a small KL does not keep the top one from changing."""
    changed_here = steps * (1 - result.metrics["same_top_token"].value)
    return max(math.ceil(_OTHER_ROUNDING * changed_here) + 2, steps // 4)


def _save_engine(engine: Generator, path: Path) -> Checks:
    if not isinstance(engine.decoder, TensorCacheDecoder):
        serving = engine.decoder.serving()
        engine.write(path)
        return Checks(serving, {}, _CHECK)
    engine.write(path)
    step, *encoder = (part.serving() for part in engine.decoder.parts())
    held = "float16" if engine.decoder.dtype.itemsize == 2 and not step.settings.get("bf16") else "float32"
    settings = {"cache": engine.decoder.cache_shapes, "cache_type": held}
    return Checks(step, settings | {"encoder_runtime": encoder[0].settings if encoder else None}, _FOLLOW + _CHECK)

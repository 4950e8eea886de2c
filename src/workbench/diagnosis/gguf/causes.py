"""Why a GGUF file differs: its tokenizer, its template, its settings, its tensors, their rounding, or the runtime."""

import statistics
from dataclasses import replace

from workbench.backends.decoding.file_check import CAUSE_BY_CODE, Difference
from workbench.backends.llamacpp import settings
from workbench.core.codes import Code
from workbench.core.errors import Unavailable, one_line
from workbench.core.recipe import ROOT
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.causes import NO_REMEDY
from workbench.diagnosis.gguf.copies import FileCase, JudgedCopy
from workbench.diagnosis.gguf.in_torch import FileRounding
from workbench.diagnosis.gguf.tensors import WrongTensor
from workbench.reports.explanation import Explanation, Layer
from workbench.reports.result import Result

ENOUGH_COMPARED = 0.9  # of a file's weights, for them to be run in torch
_ROUNDINGS_SHARE = 0.4  # of the divergence on llama.cpp, that rounding must give in torch to explain it
_NO_REPRODUCER = "the file and its original are the smallest that show it"


def investigate(case: JudgedTrial) -> Explanation | None:
    if case.comparison.setup.other is None or case.result.status in ("unchecked", "unsupported"):
        return None
    file = FileCase(case)
    mendable = [*map(_of_difference, file.differences), *_of_tensors(file.wrong_tensors)]
    left = [] if file.mended.result.status == "agrees" else _what_is_left(file)
    if mendable:
        outcome = _outcome(file.mended.result, len(mendable))
        mendable = [replace(x, remedy=_with_outcome(x.remedy or "", outcome)) for x in mendable]
    if not (found := [replace(x, reproducer=_NO_REPRODUCER) for x in mendable + left]):
        raise Unavailable(f"No fault was found in the file, but it could not be run: {case.result.reason}")
    return replace(found[0], others=found[1:])


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _of_difference(difference: Difference) -> Explanation:
    remedy = "\n".join([_sentence(difference.sentence), *difference.shown])
    return Explanation(None, difference.key, CAUSE_BY_CODE[difference.code], remedy)


def _of_tensors(wrong: list[WrongTensor]) -> list[Explanation]:
    if not wrong:
        return []
    first, *others = wrong
    remedy = f"{first.path} ({first.name} in the file) {first.how}."
    if others:
        remedy += f" These are wrong too: {one_line(', '.join(x.path for x in others), 300)}."
    return [Explanation(None, first.path, "different weights", remedy, involved=[x.path for x in wrong if others])]


def _outcome(mended: Result, count: int) -> str:
    faults = "this" if count == 1 else f"all {count} faults"
    if mended.status == "agrees":
        return f"A copy with {faults} mended agrees, and wb.repair writes it."
    if mended.status == "unavailable":
        return "wb.repair writes a mended copy, which cannot be checked without llama.cpp."
    if mended.code in CAUSE_BY_CODE:
        return f"No change to the file that was tried mends this: {mended.reason}."
    return f"A copy with {faults} mended still does not agree."


def _with_outcome(remedy: str, outcome: str) -> str:
    first, *shown = remedy.split("\n")
    return "\n".join([f"{first} {outcome}", *shown])


def _what_is_left(file: FileCase) -> list[Explanation]:
    """Explain the logits of the mended copy, whose metadata and tensors are right."""
    copy, result = file.mended, file.mended.result
    given = file.case.comparison.settings.max_kl
    limit = file.case.trial.target.max_kl if given is None else given
    if result.code in CAUSE_BY_CODE and (not result.metrics or result.metrics["kl"].value <= limit):
        return []
    if result.status == "failed":
        return [_runtime(f"Nothing wrong was found in the file, and yet {result.reason}.")]
    if file.share_compared < ENOUGH_COMPARED:
        return [] if result.status == "unavailable" else [_not_separated(file)]
    rounding = file.rounding(copy)
    if not result.decoding:
        return [_lost_precision(copy, rounding)] if rounding.kl > limit else []
    measured = statistics.fmean(kl for x in result.decoding.continuations[: rounding.prompts] for kl in x.kl)
    is_of_the_cache = result.code in (Code.CACHE_FAULT, Code.PADDING_FAULT)
    if rounding.kl >= _ROUNDINGS_SHARE * measured and not is_of_the_cache:
        return [_lost_precision(copy, rounding, measured)]
    found = _unknown_setting(file) or _runtime(
        f"Its weights give a KL of {rounding.kl:.2g} in torch, and on {result.backend} {result.reason}. "
        "Its metadata and its tensors are the original's, so try another version of llama.cpp, or another backend."
    )
    return [found, *([_lost_precision(copy, rounding)] if rounding.kl > limit else [])]


def _runtime(remedy: str) -> Explanation:
    return Explanation(None, ROOT, "runtime", remedy)


def _not_separated(file: FileCase) -> Explanation:
    if file.has_torch_original:
        why = f"Only {file.share_compared:.0%} of its weights could be found in the original"
    else:
        why = "Its reference is not a transformers model"
    return Explanation(None, ROOT, "unknown", NO_REMEDY, notes=[f"{why}, so its weights could not be run in torch."])


def _lost_precision(copy: JudgedCopy, rounding: FileRounding, measured: float | None = None) -> Explanation:
    worst = next(iter(rounding.harms))
    there = "" if measured is None else f", against {measured:.2g} on {copy.result.backend}"
    remedy = (
        f"Its rounded weights give a KL of {rounding.kl:.2g} in torch{there}. The tensor that costs most is "
        f"{worst}.weight, in {copy.file.tensors[rounding.tensors[worst]].type}. "
        "wb.repair looks for the fewest tensors to raise to more bits."
    )
    layers = [
        Layer(layer, copy.file.tensors[rounding.tensors[layer]].type, kl=x) for layer, x in rounding.harms.items()
    ]
    return Explanation(None, f"{worst}.weight", "lost precision", remedy, layers=layers)


def _unknown_setting(file: FileCase) -> Explanation | None:
    """Before the runtime is blamed, try the file without each setting that the original's has no counterpart for."""
    if not (found := without_unknown_setting(file)):
        return None
    key, _ = found
    remedy = f"Its {key} is {file.mended.file.entries[key]!r}, and the original has no such setting."
    return Explanation(None, key, "settings", f"{remedy} A copy without it agrees, and wb.repair writes it.")


def without_unknown_setting(file: FileCase) -> tuple[str, JudgedCopy] | None:
    for key in settings.unknown_keys(file.mended.file, file.case.comparison.setup.original.config):
        if (copy := file.changed(file.mended.file, {key: None}, {})).result.status == "agrees":
            return key, copy
    return None

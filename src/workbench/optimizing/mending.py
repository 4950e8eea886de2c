"""Repair a GGUF file: correct its metadata, rebuild its wrong tensors, and raise the fewest to more bits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from workbench.backends.decoding.file_check import CAUSE_BY_CODE
from workbench.backends.llamacpp.gguf_file import StoredTensor
from workbench.core.codes import Code
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.precisions import FP32, INT8_WEIGHTS
from workbench.core.recipe import Recipe
from workbench.diagnosis.case import JudgedTrial
from workbench.diagnosis.gguf import causes
from workbench.diagnosis.gguf.copies import FileCase, JudgedCopy
from workbench.optimizing import losses
from workbench.optimizing.clock import Clock
from workbench.optimizing.harms import Harms
from workbench.optimizing.ladder import HARM_LEFT_AT_8_BITS, Ladder, Move, by_value
from workbench.optimizing.repaired import Repair
from workbench.reports.wording import counted

_TYPES = {INT8_WEIGHTS.name: "Q8_0", FP32.name: "F32"}


def mend(case: JudgedTrial, clock: Clock) -> Repair:
    if case.comparison.setup.other is None:
        raise WorkbenchError(f"{case.comparison.model.name} is mended from its original: pass that as reference=.")
    if case.result.status == "agrees":
        return Repair(case.result, summary="It agrees as it is.", comparison=case.comparison)
    if case.result.status in ("unchecked", "unsupported"):
        return Repair(case.result, summary=f"No repair was found: it is {case.result.status}.")
    file, done = FileCase(case), list[str]()
    copy, raising = file.mended, _Raising(file)
    if keys := [difference.key for difference in file.differences if difference.changes]:
        done.append(f"These are now the original's: {', '.join(keys)}.")
    if paths := [tensor.path for tensor in file.wrong_tensors]:
        done.append(f"These tensors were rebuilt from the original: {one_line(', '.join(paths), 300)}.")
    if copy.result.code in (Code.DIVERGENCE, Code.NOT_FINITE) and file.share_compared >= causes.ENOUGH_COMPARED:
        if removed := causes.without_unknown_setting(file):
            done, copy = [*done, f"{removed[0]} was removed."], removed[1]
        else:
            clock.run(raising.run)
    if raising.best:
        copy = raising.best
        done.append(raising.summary(is_cut_short=clock.ran_out))
    if copy.result.status == "unavailable" and done:
        done.append(f"The copy could not be checked, since {copy.result.reason}.")
    elif copy.result.status != "agrees":
        ending = f" within {clock.limit:g} s" if clock.ran_out else ""
        why = "no change that was tried mends this" if copy.result.code in CAUSE_BY_CODE else "it still does not agree"
        return Repair(copy.result, summary=" ".join([*done, f"No repair was found{ending}: {why}."]))
    return _finish(case, copy, raising.recipe, done)


def _finish(case: JudgedTrial, copy: JudgedCopy, raised: Recipe | None, done: list[str]) -> Repair:
    result, first = copy.result, case.result
    if result.size_mb and first.size_mb and raised:
        done.append(f"The file takes {result.size_mb:,.4g} MB against {first.size_mb:,.4g} MB.")
    if result.status == "agrees" and copy.comparison.settings.timing:
        [result] = copy.comparison.run([copy.comparison.trial_of(result)])
        done.append(f"It gives {result.speed}.")
    layers = raised.layers if raised else {}
    in_fp32, at_8_bits = ([x for x in layers if layers[x] == name] for name in (FP32.name, INT8_WEIGHTS.name))
    fix = Repair(result, in_fp32, first, summary=" ".join(done), comparison=copy.comparison)
    return replace(fix, raised_to_8_bits=at_8_bits)


def _moves(layer: str, harm: float, tensor: StoredTensor) -> list[Move]:
    """A move costs the bits that it adds, so that a large tensor at 8 bits is among the last to be raised."""
    if tensor.bits < 8:
        to_8_bits = Move(layer, INT8_WEIGHTS.name, harm, (8 - tensor.bits) * tensor.count)
        return [to_8_bits, Move(layer, FP32.name, harm * HARM_LEFT_AT_8_BITS, (FP32.bits - 8) * tensor.count)]
    return [Move(layer, FP32.name, harm, (FP32.bits - tensor.bits) * tensor.count)] if tensor.bits < FP32.bits else []


class _Raising:
    """The ladder of `repair`, on which a recipe only lists the layers whose tensors are written anew."""

    def __init__(self, file: FileCase) -> None:
        self._file, self._tensors = file, dict[str, str]()
        self._excesses: dict[Recipe, float] = {}
        self._passed: dict[Recipe, JudgedCopy] = {}
        self.best: JudgedCopy | None = None
        self.recipe: Recipe | None = None

    def run(self) -> None:
        start, stored = Recipe("int4_weights"), self._file.mended.file.tensors
        rounding, harms, moves = self._file.rounding(self._file.mended), Counter[str](), list[Move]()
        owners = {name: layer for layer, name in reversed(rounding.tensors.items())}  # A tied tensor has two layers.
        for layer, harm in rounding.harms.items():
            harms[owners[rounding.tensors[layer]]] += harm  # type: ignore[assignment]
        self._tensors = {layer: name for name, layer in owners.items()}
        for layer, harm in harms.items():
            moves += _moves(layer, harm, stored[self._tensors[layer]])
        ladder, count = Ladder(start, by_value(moves), Harms(dict(harms))), None
        self._excesses[start] = losses.excess_of(self._file.mended.result, self._file.case.comparison.settings)
        for count in ladder.climb(self._excess):
            self._keep(ladder, ladder.moves[:count])
        for fewer in ladder.thin_out(count, self._excess) if count else ():
            self._keep(ladder, fewer)

    def _excess(self, recipe: Recipe) -> float:
        if recipe not in self._excesses:
            rebuilt = {self._tensors[layer]: _TYPES[name] for layer, name in recipe.layers.items()}
            copy = self._file.changed(self._file.mended.file, {}, rebuilt)
            self._excesses[recipe] = losses.excess_of(copy.result, copy.comparison.settings)
            self._passed = {recipe: copy}  # Only the last is kept, since each is a whole file on the disk.
        return self._excesses[recipe]

    def _keep(self, ladder: Ladder, moves: Sequence[Move]) -> None:
        if (recipe := ladder.recipe(moves)) in self._passed:
            self.best, self.recipe = self._passed[recipe], recipe

    def summary(self, *, is_cut_short: bool) -> str:
        assert self.recipe
        raised = f"{len(self.recipe.layers)} of {counted(len(self._tensors), 'tensor')} got more bits."
        fewer = " The time limit cut the search short, so fewer may do." if is_cut_short else ""
        return f"{raised}{fewer} The search used every prompt: check it on others."

"""Prompts, with the reference's continuations of them."""

import copy
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch

from workbench.backends import registry
from workbench.backends.base import Backend
from workbench.backends.building import build_generator, decoding_plan
from workbench.backends.decoding.file_check import FileCheck, LanguageOriginal
from workbench.backends.decoding.generator import Generator
from workbench.backends.engines.engine import Engine
from workbench.core.codes import Code, Note
from workbench.core.errors import InputError, Unsupported, WorkbenchError
from workbench.core.fingerprint import fingerprint
from workbench.core.recipe import NEAREST
from workbench.core.signature import Inputs
from workbench.inputs.prompting import Prompts, calibration
from workbench.judging.tasks.transcription import Transcription
from workbench.judging.verdict import Evidence
from workbench.loaders.language import generation_settings_of
from workbench.loaders.model import Model
from workbench.recipes.calibration import Calibration
from workbench.recipes.plan import Plan
from workbench.reports.result import Result
from workbench.workloads.base import AsPublished, Checks, Description, Items, Workload
from workbench.workloads.prompts import checks, steps
from workbench.workloads.prompts.judge import PromptJudge, with_file_check
from workbench.workloads.prompts.reference import Continuations, run_reference
from workbench.workloads.prompts.steps import Decoded
from workbench.workloads.settings import Settings
from workbench.workloads.setup import Setup, check_reference
from workbench.workloads.tensors.calls import seed
from workbench.workloads.tensors.reference import reference_name
from workbench.workloads.trial import Trial

_FOR_A_FORWARD_PASS = (
    "more_inputs",
    "expected",
    "tolerance",
    "atol",
    "min_sqnr_db",
    "accept",
    "outputs",
)
_NO_FIT_WITH_AN_ENCODER = "A model that decodes after an encoder cannot be fitted to data: use method='nearest'."
_SECONDS_FOR_A_FILE_CHECK = 60  # for each step, one of which runs a stranger's template
_IMPORTS = ("transformers.cache_utils", "transformers.masking_utils", "transformers.generation.utils")


@dataclass
class PromptWorkload(Workload):
    prompts: Prompts
    prompt_judge: PromptJudge
    wanted: Continuations = field(default_factory=Continuations)  # once the reference has run
    original: LanguageOriginal | None = None  # likewise, if a file's tokenizer and settings may be held against it

    @classmethod
    def of(cls, setup: Setup, prompts: Prompts) -> Self:
        settings = setup.settings
        _refuse_unused(settings, is_speech_model=prompts.reader.takes_sound)
        for side in filter(None, (setup.model, setup.other)):
            if side is setup.model and side.is_language_file:  # The verdict reports another vocabulary.
                continue
            if generation_settings_of(side).vocabulary != prompts.reader.generation.vocabulary:
                raise WorkbenchError(
                    f"{side.name} has another vocabulary than the model that the prompts were made for."
                )
        judge = PromptJudge.of(prompts, settings)
        workload = cls(prompts, judge, notes=list(prompts.notes), streams=True, decodes=True, imports=_IMPORTS)
        workload.calibration = _calibration(settings.calibration, prompts)
        return workload

    @property
    def batch_size(self) -> int:
        return min(self.prompts.batch_size, len(self.prompts))

    def describe(self) -> Description:
        prompts, task = self.prompts, Transcription.name if self.prompt_judge.words_decide else None
        words = f"{len(prompts):,} in batches of {prompts.batch_size}, each with up to {prompts.new_tokens} new tokens"
        fingerprints: dict[str, str | None] = {"data": prompts.fingerprint}
        if self.calibration is not None:
            fingerprints["calibration"] = fingerprint(self.calibration)
        return Description({"inputs": {"prompts": words}}, fingerprints, prompts.items_fingerprint, task)

    def preparer(self, setup: Setup) -> Model:
        model, reader = copy.copy(setup.model), self.prompts.reader
        model.tokenizer, model.feature_extractor = reader.tokenizer, reader.feature_extractor
        return model

    def in_batches_of(self, size: int) -> tuple[Any, list[Any], list[str]]:
        if len(self.prompts) < size:
            raise InputError(f"there are only {len(self.prompts)} prompts.")
        resized = copy.copy(self.prompts)
        resized.batch_size = size
        return resized, [], []

    def item_keys(self) -> list[Sequence[Hashable]]:
        return [[fingerprint(encoded)] for encoded in self.prompts.encoded]

    def calibration_from(self, items: Items) -> list[Inputs] | None:
        if self.prompts.reader.generation.has_encoder:
            return None
        return calibration.read_batches(self.prompts.only(list(items)), self.prompts.reader)

    def only(self, items: Items) -> Self:
        return replace(self, prompts=self.prompts.only(list(items)), notes=[])

    def without(self, items: Items) -> Self:
        others = [number for number in range(len(self.prompts)) if number not in items]
        return replace(self, prompts=self.prompts.only(others), notes=list(self.notes))

    def reference(self, setup: Setup) -> None:
        precision = setup.settings.reference_precision
        build = replace(self, identity=setup.frozen_original.identity).build
        arguments = build, self.prompts, setup.device, precision
        outcome = setup.run_original(run_reference, *arguments, imports=self.imports, per_step=True)
        check_reference(outcome)
        failed = Continuations(unusable=Note(f"the reference could not run: {outcome.reason}", Code.NO_REFERENCE))
        self.identity, self.wanted = setup.frozen.identity, outcome.value or failed
        name = reference_name(setup.original, setup.device, precision)
        self.reference_name = f"{setup.other.name} ({name})" if setup.other else name
        if self.prompts.batch_size == 1 and not self.prompts.reader.takes_sound:
            self.notes.append(Note("Padding was not checked: that takes a batch_size above 1.", Code.PROMPTS))
        contents = [self.prompts.reader.as_given_to_tokenizer(x) for x in self.prompts.texts if x is not None]
        self.original = LanguageOriginal(self.prompts.reader, setup.original.config, contents)
        if setup.other:
            self.file_check = self._check_file(setup)

    def _check_file(self, setup: Setup) -> FileCheck:
        """This has a worker of its own, since it needs no runtime and may explain why the file does not run."""
        if not setup.model.holds_tokenizer:
            return FileCheck()
        backend, label = registry.native(setup.model), "the file's tokenizer and settings"
        limits = {"imports": backend.imports(setup.model, setup.model.holds), "per_step": True}
        limits |= {"timeout": min(setup.settings.timeout, _SECONDS_FOR_A_FILE_CHECK)}
        outcome = setup.run(setup.task(label, backend.check_file, setup.frozen.snapshot, self.original, **limits))
        return outcome.value or FileCheck(doubt=f"its tokenizer and settings could not be checked: {outcome.reason}")

    def for_file(self, setup: Setup) -> Self:
        return replace(self, identity=setup.frozen.identity, file_check=self._check_file(setup))

    def calibration_for(self, trial: Trial) -> list[Inputs] | None:
        """Return the batches that this trial's build is fitted to, if it is fitted."""
        if trial.built_with.method == NEAREST:
            return None
        if self.prompts.reader.generation.has_encoder:
            raise Unsupported(_NO_FIT_WITH_AN_ENCODER)
        return self.calibration or calibration.part_of(self.prompts)

    def plan(self, model: Model, trial: Trial) -> Plan:
        settings = {"options": {**trial.options}, "identity": self.identity, "calibration": self.calibration_for(trial)}
        return decoding_plan(model, trial.built_with, trial.device, **settings)

    def engine(self, backend: Backend, plan: Plan) -> Generator:
        return build_generator(backend, plan, self.prompts.reader, self.prompts.batch_size)

    def run(self, engine: Engine, trial: Trial, built: Callable[[], None] = lambda: None) -> Decoded:
        seed(0)
        self.timed_call(engine)()  # This compiles the step.
        built()
        found = self._follow_reference(engine)
        assert isinstance(engine, Generator)
        if (file := engine.decoder.file) and self.original and not engine.plan.model.holds_tokenizer:
            found.file_check = trial.backend.check_file(file, self.original)
        return found

    def _follow_reference(self, engine: Engine) -> Decoded:
        return Decoded() if self.wanted.unusable else steps.follow(engine, self.prompts, self.wanted.expected)

    def timed_call(self, engine: Engine) -> Callable[[], object]:
        return steps.first_search(engine, self.prompts).step_for_timing()

    def run_warm(self, engine: Engine, trial: Trial, observed: Decoded) -> Decoded:
        if not trial.timing:
            return observed
        return replace(observed, first_token_ms=steps.first_token_ms(steps.first_search(engine, self.prompts)))

    def run_simulated(self, simulation: Engine, trial: Trial, real: Decoded) -> Decoded:
        return replace(self._follow_reference(simulation), first_token_ms=real.first_token_ms)

    def judge(self, trial: Trial, observed: Decoded, as_published: AsPublished | None = None) -> Evidence:
        unseen = calibration.unseen_prompts(self.prompts, self.calibration_for(trial) or [])
        evidence = self.prompt_judge.evidence(self.prompts, self.wanted, trial, observed, as_published, unseen)
        return with_file_check(with_file_check(evidence, observed.file_check), self.file_check)

    def judge_error(self, trial: Trial, error: WorkbenchError) -> Evidence:
        is_refused = isinstance(error, Unsupported)  # Another backend says nothing about the file.
        return with_file_check(Evidence(error), FileCheck() if is_refused else self.file_check)

    def worst_step(self, model: Model, result: Result) -> Inputs | None:
        if not (model.past and result.decoding and result.decoding.continuations):
            return None
        kls = [sum(continuation.kl) for continuation in result.decoding.continuations]
        worst = kls.index(max(kls))
        ids = torch.cat([self.prompts.encoded[worst], torch.tensor(self.wanted.tokens[worst][:-1]).long()])
        return model.past.first_call(ids[None, : model.past.fixed_size(1)])

    def save_with_checks(self, model: Model, trial: Trial, result: Result, path: Path) -> Checks:
        engine = self.engine(trial.backend, self.plan(model, trial))
        return checks.save(engine, self.prompts, self.wanted.expected, trial, result, path)


def _calibration(given: Any, prompts: Prompts) -> list[Inputs] | None:
    if given is None:
        return None
    if prompts.reader.generation.has_encoder:
        raise WorkbenchError(f"calibration does not apply to these prompts. {_NO_FIT_WITH_AN_ENCODER}")
    if isinstance(given, Calibration) or (isinstance(given, str | os.PathLike) and str(given).endswith(".json")):
        raise WorkbenchError("A saved calibration holds only ranges. For prompts, calibration is texts or their file.")
    return calibration.read_batches(given, prompts.reader)


def _refuse_unused(settings: Settings, *, is_speech_model: bool) -> None:
    unused = [name for name in _FOR_A_FORWARD_PASS if getattr(settings, name) not in (None, [])]
    if settings.task is not None and not (is_speech_model and settings.task == Transcription.name):
        unused.append("task")
    if settings.max_drop is not None and not is_speech_model:
        unused.append("max_drop")
    if unused:
        raise WorkbenchError(f"{unused[0]} does not apply to these prompts. Their limit is max_kl.")

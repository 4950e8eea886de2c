"""What `explain` returns."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core import files, late, source_lines
from workbench.core.errors import WorkbenchError
from workbench.reports.model_layer import ModelLayer
from workbench.reports.outline import Outline, Outlined, figures_of, file_type, write
from workbench.reports.report_file import decode_result, encode_result, finite
from workbench.reports.result import Result
from workbench.reports.sharing import shareable

FORMAT, _VERSION = "inference-workbench explanation", 1
CAUSES = {
    "overflow": "a value is too large for the number format",
    "underflow": "a value is too small for the number format, and becomes zero",
    "lost precision": "the number format has too few digits for this layer",
    "outlier": "a few huge activations set the int8 scale, and the rest round away",
    "calibration range": "the calibration data does not span the activations of these inputs",
    "ill-conditioned": "the model amplifies fp32 rounding, so the backend may be as right as the reference",
    "exporter optimiser": "the exporter's optimiser changes what the model computes",
    "runtime fusion": "the runtime's optimiser fuses operators wrongly",
    "fused attention": "the fused attention kernel gives other values than the model's own operators",
    "wrong translation": "the operator does something else on this backend, even alone and with no optimiser",
    "frozen by tracing": "a branch or a size was fixed to what the example input had",
    "export path": "the module takes another path while it is exported, such as one without an eager-only shortcut",
    "lost state": "the model keeps state between calls, and the engine does not",
    "kept state": "the model keeps state between calls, and its reference does not",
    "accumulated rounding": "each call is right, but its rounding adds up in the state that is fed back",
    "accumulated error": "each call is off by less than the limit, and that adds up in the state that is fed back",
    "cache fault": "steps that use the key-value cache give other logits than one pass without it",
    "padding fault": "a prompt gives other logits in a padded batch than alone",
    "ties": "equal values are put in another order; both answers may be valid",
    "train mode": "the model is in train mode",
    "random layer": "the layer draws random numbers, so the model does not even agree with itself",
    "preprocessing": "only one side scales, standardises or rearranges its input",
    "input order": "its inputs have each other's places or names",
    "output order": "its outputs have each other's places or names",
    "postprocessing": "only one side has a last step such as a softmax or pooling",
    "different weights": "its weights are not those of the reference",
    "different operator": "it computes something else than the reference does there",
    "missing values": "the file treats NaN otherwise than its reference does",
    "categories": "the file has other names or another order for the categories of a column",
    "rounded inputs": "the file takes float32, and its estimator depends on the digits that this loses",
    "tokenizer": "the file's tokenizer gives other tokens than the original's",
    "chat template": "the file's chat template writes another prompt than the original's",
    "settings": "a setting in the file is not that of the original's configuration",
    "runtime": "the file holds the original's model, and the runtime computes something else with it",
    "cannot run": "the backend cannot build or run this layer",
    "unknown": "no experiment settled it",
}


@dataclass
class Layer:
    """A row of an explanation. Errors are relative to the scale of the layer's output."""

    layer: str
    operator: str
    own_error: float | None = None  # alone, on the reference's activations
    accumulated_error: float | None = None  # in place, with the errors that it inherits
    effect: float | None = None  # of its own error on the outputs, as a multiple of the allowance
    smallest: float | None = None  # magnitude other than zero
    largest: float | None = None
    kl: float | None = None  # for prompts: the mean divergence when this layer alone rounds


@dataclass(repr=False)
class Explanation(Outlined):
    result: Result | None = None  # the verdict that is being explained
    culprit: str | None = None  # a module's path, a node's name, or "(model)" for the outermost forward
    cause: str | None = None  # a key of CAUSES
    remedy: str | None = None
    operator: str = ""
    source: str = ""  # file:line, or a notebook's cell and line with that line's text
    involved: list[str] = field(default_factory=list)  # when it takes several operators together
    layers: list[Layer] = field(default_factory=list)
    builds: int = 0
    notes: list[str] = field(default_factory=list)
    # The reproducer's files, or why there is none.
    reproducer: dict[str, bytes] | str = field(default="nothing was found to be wrong", metadata={"saved": False})
    others: list["Explanation"] = field(default_factory=list)  # further faults, independent of this one
    model_layers: list[ModelLayer] = field(default_factory=list)
    # What `correct` calls. It holds code, so it is never read from a file.
    corrector: Any = field(default=None, compare=False, metadata={"saved": False})

    @property
    def can_correct(self) -> bool:
        return self.corrector is not None

    @property
    def code(self) -> str:
        """The functions that mend the inputs and outputs, for all the faults together. `wb.wrap` takes them."""
        return next(filter(None, ((x.remedy or "").partition("\n")[2] for x in (self, *self.others))), "")

    def correct(self) -> Any:
        """Apply the remedies to a copy of the model, and check it. The answer has `model`, `result` and `save`."""
        if not self.corrector:
            instead = self._how_to_apply() or self.remedy or "Nothing was found to be wrong."
            raise WorkbenchError(f"This explanation cannot make a corrected model. {instead}")
        return self.corrector()

    def _how_to_apply(self) -> str:
        if self.corrector:
            return "correct() makes a corrected copy and checks it. On the command line, add --repair FILE."
        own = ", ".join(f"{name}={name}" for name in ("before", "after") if f"def {name}(" in self.code)
        calls = [f"wb.wrap(model, inputs, {own}) gives a model to check."] if own else []
        if "def after_reference(" in self.code:
            calls.append("wb.wrap(reference, inputs, after=after_reference) gives a reference to check against.")
        return " ".join(["Run the code.", *calls]) if calls else ""

    def _further_faults(self) -> Iterator[str]:
        """Describe each of the others. Several faults may share one piece of code, which is shown once."""
        shown = {(self.remedy or "").partition("\n")[2]}
        for other in self.others:
            text, _, code = (other.remedy or "").partition("\n")
            source = f", in {source_lines.quoted(other.source)}" if other.source else ""
            text = f"{other.cause} at {other.culprit}{source}. {text}"
            if code:
                text = f"{text.rstrip(':.')}. Its code is above." if code in shown else f"{text}\n{code}"
                shown.add(code)
            yield text

    def outline(self) -> Outline:
        lines = [
            ("Deviation", repr(self.result)),
            ("Culprit", f"{self.culprit} ({self.operator})" if self.operator else self.culprit or "none"),
            ("Together", ", ".join(self.involved)),
            ("Source", source_lines.quoted(self.source)),
            ("Cause", f"{self.cause}: {CAUSES.get(self.cause, '')}".rstrip(": ") if self.cause else ""),
            ("Remedy", self.remedy or ""),
            *(("Also", other) for other in self._further_faults()),
            ("Apply", self._how_to_apply()),
            *(("Note", note) for note in self.notes),
        ]
        return Outline(facts=[(name, text) for name, text in lines if text])

    def to_frame(self) -> Any:
        import pandas as pd

        from workbench.reports.frames import or_words

        frame = pd.DataFrame(map(dataclasses.astuple, self.layers), columns=[x.name for x in dataclasses.fields(Layer)])
        return or_words(frame, "No layer was measured.")

    def plot(self) -> Any:
        """Each layer's own and accumulated error, and its range of values against the format's limits; or its KL."""
        return late.explanation_figure(self)

    def map(self) -> Any:
        """Draw the module tree, coloured by each layer's own error."""
        return late.model_map(self)

    def for_sharing(self) -> "Explanation":
        first, *others = (dataclasses.replace(x, source=source_lines.quoted(x.source)) for x in (self, *self.others))
        return shareable(dataclasses.replace(first, others=others, corrector=None))

    def save(self, path: files.PathLike) -> Path:
        """Write .json, which `wb.load_report` reads, or a self-contained .html page."""
        shared = self.for_sharing()
        if file_type(path, "diagnosis", (".json", ".html")) == ".html":
            outline = dataclasses.replace(shared.outline(), title="Where does it go wrong?")
            return write(path, late.as_page([outline], *figures_of(shared)))
        return write(path, json.dumps({"format": FORMAT, "version": _VERSION} | _encode(shared), indent=1) + "\n")

    def save_reproducer(self, folder: files.PathLike) -> Path:
        """Write the smallest failing piece, its inputs, and a script that needs only torch and the runtime."""
        if isinstance(self.reproducer, str):
            raise WorkbenchError(f"There is no reproducer: {self.reproducer}.")
        readme = f"{self!r}\n\nRun: python reproduce.py\n"
        for name, content in (self.reproducer | {"README.txt": readme.encode()}).items():
            with files.writing(Path(folder) / name) as draft:
                draft.write_bytes(content)
        return files.existing(folder)


def _encode(why: Explanation) -> dict[str, Any]:
    data = {x.name: getattr(why, x.name) for x in dataclasses.fields(why) if x.metadata.get("saved", True)}
    data["layers"] = [{name: finite(value) for name, value in vars(row).items()} for row in why.layers]
    data["model_layers"] = list(map(vars, why.model_layers))
    return data | {"result": why.result and encode_result(why.result), "others": list(map(_encode, why.others))}


def _decode(data: dict[str, Any]) -> Explanation:
    def layer(layer: str, operator: str, **figures: Any) -> Layer:
        return Layer(layer, operator, **{name: None if x is None else float(x) for name, x in figures.items()})

    data["layers"] = [layer(**row) for row in data["layers"]]
    data["model_layers"] = [ModelLayer(**x) for x in data["model_layers"]]
    data |= {"result": data["result"] and decode_result(data["result"]), "others": list(map(_decode, data["others"]))}
    return Explanation(**data, reproducer="a saved explanation holds no part of the model")


def read(path: files.PathLike) -> Explanation:
    return _decode(files.read_json(path, FORMAT, _VERSION)[1])

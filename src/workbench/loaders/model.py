"""What every loader returns."""

import copy
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from workbench.core import cache
from workbench.core.codes import Code, Note
from workbench.core.errors import Unsupported
from workbench.core.precisions import AS_IS, FP32, precision_of
from workbench.core.signature import Inputs, Signature, Spec
from workbench.loaders.past_layout import PastLayout


class Model:
    """A model in any format. Only backends look at its `kind`; other code asks what it can do."""

    kind: ClassVar[str]
    description: ClassVar[str]
    is_python = False  # It is the user's own module or function, whose layers can be hooked, replaced and trained.
    has_torch_module = False  # `module()` works, so torch's backends and exporters can take it.
    has_editable_graph = False  # Its nodes can be cut out or widened to fp32 in the file itself, with no export.
    is_scripted = False  # It runs in TorchScript's interpreter, and is saved with its nested inputs.
    is_converted = False  # It is a graph in another library's operators, which an exporter has made.
    is_estimator = False  # It is a fitted scikit-learn object, which takes a table and serves only as a reference.
    is_language_file = False  # It is a decoder that another tool wrote. It takes prompts as its reference reads them.
    holds_tokenizer = False  # Its file has a tokenizer and settings of its own, which `Backend.check_file` compares.
    generation: Any = None  # the `GenerationSettings` of such a file, if it tells them
    past: PastLayout | None = None  # the inputs of an ONNX file that takes past keys and values
    own_tokenizer: Any = None  # the tokenizer in such a file
    has_strings = False  # Some of its inputs or outputs are strings.
    takes_missing_values = False  # It has a rule of its own for NaN, as trees and imputers do.
    missing_text = ""  # what stands for a missing value among strings
    columns: list[str] | None = None  # those that its estimator was fitted on, if its reference is an estimator
    random_nodes: list[str] = []  # the names of a graph's nodes that draw random numbers
    can_fix_draws = False  # All of those can be made to draw the same numbers on every backend.
    fixes_draws = False  # That is done wherever its outputs are judged. What is timed and saved still draws its own.
    shows_layers = True  # The values between its layers can be read.
    converts_float64 = True  # A float64 tensor is converted to the type that it declares, and not refused.
    stateless = False  # Its format rules out any state between calls.
    declares_state: bool | None = None  # whether a compiled file keeps state between calls, if its format says
    training = False
    checkpoint_precision = FP32.name  # the precision of a transformers model's published weights
    fixed_types: dict[str, torch.dtype] = {}  # the types of the float inputs that no precision converts, by path
    weights_file = ""  # the checkpoint that `weights=` named
    made_from: list[str] = []  # the files of the model that this one is an edited copy of
    processor: Any = None  # what `preprocess` was made from: a transformers processor, or timm's settings
    read_by: Any = None  # the backend that recognised its file, if that is not a built-in one
    _format = FP32.name  # the coarsest number format in a file

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] = []  # the names of the positional arguments
        self.variadic: str | None = None  # the name of `*args`
        self.by_position: int | None = None  # how many arguments must be passed by position; the rest go by name
        self.defaults: dict[str, Any] = {}  # the default of each argument that has one
        self.signature: Signature | None = None  # None unless the format declares a signature
        self.hints: dict[str, Spec | None] = {}  # otherwise, what suits each argument; None is unknown
        self.flat = False  # whether it is a saved engine that takes and returns flat tensors
        self.device: str | None = None  # the only device that it runs on, if it is compiled
        self.obstacle: str | None = None  # why no backend can be checked on it
        self.example: Any = None  # inputs that came with it
        self.preprocess: Callable[[Any], torch.Tensor] | None = None  # a PIL picture -> one item of a batch
        self.preprocess_together: Callable[[list[Any]], Inputs] | None = None  # pads pictures to one size
        self.class_names: list[str] = []  # the name of each class, by its number
        self.tokenizer: Any = None
        self.feature_extractor: Any = None  # turns a speech model's sound into its inputs
        self.prompt = ""  # what goes before each text
        self.task: str | None = None  # the task that its repository names, if any
        self.origin = ""  # a sentence that names the files and revision of a hub model
        self.read_from: tuple[str, Any] | None = None  # the path that was loaded, with its stamp at the time

    def source_files(self) -> list[str]:
        """Return the files that it was read from. Those of a folder are left out, since an export may well go there."""
        named, stamps = self.read_from or ("", ())
        found = [] if os.path.isdir(named) else [file for file, _, _ in stamps]
        return [*found, *filter(None, [self.weights_file]), *self.made_from]

    def __repr__(self) -> str:
        return f"<{self.name}: {self.description}{f' taking {self.signature.describe()}' if self.signature else ''}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "processor"}
        return state | dict.fromkeys(["example", "preprocess", "preprocess_together", "tokenizer", "feature_extractor"])

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy keeps the preprocessing."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def module(self, device: str = "cpu") -> torch.nn.Module:
        """Return a fresh copy as a torch module that `torch.export` can read.

        `device` is for those that name one inside.
        """
        raise Unsupported(f"this backend needs a torch model, and {self.name} is {self.description}")

    @property
    def config(self) -> Any:
        """A transformers model's configuration, or the settings in a language-model file."""
        return getattr(getattr(self, "source", None), "config", None)

    @property
    def stored_at(self) -> str:
        """The precision of an engine that the workbench saved."""
        return self.signature.precision if self.signature else "fp32"

    @property
    def holds(self) -> str:
        """The precision whose limits apply when it runs unchanged."""
        return self.stored_at if precision_of(self.stored_at).reduced else self._format

    @property
    def first_precision(self) -> str:
        """The precision to check at when none is named.

        It is as_is for a file that another tool has quantised or cast.
        """
        return FP32.name if self.holds == self.stored_at else AS_IS.name

    @property
    def is_engine(self) -> bool:
        """Whether it is a file whose number formats are fixed, so that asking for fp32 converts nothing."""
        return self.flat or isinstance(self, FileModel)

    @property
    def can_keep_layers(self) -> bool:
        """Whether chosen layers can stay in fp32 while the rest is converted."""
        return self.is_python or self.has_editable_graph

    @property
    def takes_nested_arguments(self) -> bool:
        """Whether its runtime takes the model's own arguments, rather than a flat list of tensors."""
        return self.has_torch_module and not self.flat

    @property
    def is_large(self) -> bool:
        """Whether another copy of it would cost seconds."""
        return self.size() > 500e6

    def notes(self) -> list[str]:
        return [Note(self.origin, Code.ORIGIN)] if self.origin else []

    def beside(self, model: "Model") -> tuple["Model", "Model"]:
        """Return a model and this reference of it, each told what it needs to know of the other."""
        return model, self

    def takes_as_prompts(self, inputs: Any) -> bool:
        """Say whether these inputs are read as prompts, though `wb.inputs.prompts` did not make them."""
        return self.is_language_file

    def place_of_failure(self, inputs: Inputs) -> str:
        """Say where it raises on these inputs, if its own error does not."""
        return ""

    def with_same_draws(self) -> Self:
        marked = copy.copy(self)
        marked.fixes_draws = True
        return marked

    def table_for(self, inputs: Inputs, as_given: Any) -> Any:
        """Return what an estimator takes for another model's inputs."""
        raise NotImplementedError

    def reseeded(self) -> "Model":
        """Return the same model, with any random seed that is built into it changed."""
        return self

    def size(self) -> int:
        """Return about how many bytes its weights take."""
        return len(getattr(self, "data", b""))

    def portable(self) -> "Model":
        """Return the same model, in a form that needs no shared disk."""
        return self

    def positional_names(self, count: int) -> list[str]:
        extra = count - len(self.names) if self.variadic else 0
        return self.names + [f"{self.variadic}_{index}" for index in range(extra)]

    def call(self, function: Callable[..., Any], inputs: Inputs) -> Any:
        if self.flat and self.signature:
            outputs = function(*self.signature.flatten(inputs).values())
            return self.signature.unflatten([outputs] if isinstance(outputs, torch.Tensor) else outputs)
        names = self.positional_names(len(inputs))[: self.by_position]
        leading = list(itertools.takewhile(inputs.__contains__, names))
        return function(*(inputs[name] for name in leading), **{k: v for k, v in inputs.items() if k not in leading})


class FileModel(Model):
    def __init__(self, path: Path) -> None:
        super().__init__(path.name)
        self.path = path
        self.sidecars: list[str] = []  # relative to the file's folder
        self.keep_alive: Any = None  # the temporary folder that holds the file, if any
        self.packed_files: dict[str, bytes] = {}

    def files(self) -> dict[str, Path]:
        return {name: self.path.parent / name for name in [self.path.name, *self.sidecars]}

    def source_files(self) -> list[str]:
        return [*super().source_files(), *map(str, self.files().values())]

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files().values())

    def __content__(self) -> list[str]:
        return [cache.file_digest(file) for file in self.files().values()]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"keep_alive": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, packed_files={})
        if state["packed_files"]:
            self.keep_alive = cache.Scratch()
            self.path = self.keep_alive.path / self.path.name
            for name, file in self.files().items():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(state["packed_files"][name])

    def without_links(self) -> Self:
        """Return a copy if a sidecar is a link, as in the hub's cache: OpenVINO and onnx_ir refuse to follow one."""
        if not any(x.is_symlink() or x.stat().st_nlink > 1 for x in map(self.path.parent.joinpath, self.sidecars)):
            return self
        copied = copy.copy(self)
        copied.keep_alive = cache.Scratch()
        copied.path = copied.keep_alive.path / self.path.name
        for source, target in zip(self.files().values(), copied.files().values(), strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        return copied

    def portable(self) -> "FileModel":
        packed = copy.copy(self)
        packed.packed_files = {name: file.read_bytes() for name, file in self.files().items()}
        return packed

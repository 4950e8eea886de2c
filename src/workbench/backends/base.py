"""What a backend declares."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from workbench.backends.decoding.decoder import Decoder, ExportedDecoder, ModuleDecoder
from workbench.backends.decoding.decoding_step import step_plans
from workbench.backends.decoding.file_check import FileCheck, LanguageOriginal
from workbench.backends.engines.engine import Engine
from workbench.backends.graph import Graph
from workbench.backends.onnx_conversion.onnx_export import OPTIMISER
from workbench.backends.torch_conversion.torch_attention import FUSED_ATTENTION
from workbench.backends.torch_conversion.torch_module import prepare
from workbench.core.devices import require_device
from workbench.core.errors import Unavailable, Unsupported
from workbench.core.file_formats import FileFormat
from workbench.core.precisions import AUTOCAST, PRECISIONS, precision_of
from workbench.core.torch_compat import DISPATCH_IMPORTS
from workbench.inputs.arguments import Sample
from workbench.loaders import load
from workbench.loaders.language import encoder_path
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.recipes.weight_formats import Format, WeightLayer, stored_bytes


@dataclass(frozen=True)
class Switch:
    """A switch is something that `options={name: False}` turns off.

    `explain` tries each, and blames `cause` if that helps.
    """

    name: str
    cause: str
    remedy: str


WEIGHTS_ONLY = ("int8_weights", "int4_weights")
EXPORT_OPTIMISER = Switch(OPTIMISER, "exporter optimiser", "Export with torch.onnx.export(..., optimize=False)")
ATTENTION_FUSION = Switch(FUSED_ATTENTION, "fused attention", "Leave attention as the model wrote it")


class Backend:
    """Subclass this, give it a `name` and a `build`, and pass it to `wb.register_backend`."""

    name = ""
    quick = False  # builds in seconds, so `compare` includes it by default
    precisions: tuple[str, ...] = ("fp32", "tf32", "fp16", "bf16", "int8", "int8_calib")  # a later one is opt-in
    mixed: tuple[str, ...] = ("fp16", "bf16", "int8", "int8_calib")  # at which it can keep chosen layers in fp32
    devices: tuple[str, ...] = ("cpu", "cuda")
    formats: tuple[str, ...] = ("torch", "torchscript", "exported")  # the `Model.kind`s that it takes
    decodes = True  # whether the backend takes prompts
    only_decodes = False  # whether it takes nothing else
    exports = False  # whether a build starts from an ONNX export, which can be made ahead of the trial
    traces = False  # whether a build runs the model on the device and is cached, so that it can be made ahead
    requires: tuple[str, ...] = ()  # modules
    switches: tuple[Switch, ...] = ()
    choices: tuple[str, ...] = ()  # further options that are on by default, and that `explain` leaves alone
    file_format: FileFormat | None = None  # the format that its engines are saved in, which `wb.load` then reads
    references: dict[str, str] = {}  # the `Model.kind`s whose reference it runs, with a report's name for each
    reference_device: str | None = None  # where it runs a reference, if not on the comparison's device

    @property
    def option_names(self) -> list[str]:
        return [*(switch.name for switch in self.switches), *self.choices]

    @property
    def is_searched(self) -> bool:
        """Whether `optimize` tries it by default."""
        return self.quick

    def takes(self, model: Model) -> bool:
        return model.kind in self.formats

    def build(self, plan: Plan) -> Engine | Callable[..., Any]:
        """Return an Engine, or any callable that takes the model's arguments. Raise `Unsupported` to decline."""
        raise NotImplementedError(f"the backend {self.name!r} has no build method")

    def decoder(self, plan: Plan) -> Decoder:
        """Return a decoder for prompts.

        By default, what `build` returns is called with a transformers model's cache arguments.
        """
        if not plan.model.is_python:
            return ExportedDecoder(plan, self.decoding_parts(plan))
        built = self.build(plan)
        return ModuleDecoder(plan, getattr(built, "function", built), self.name, lambda: self.decoding_parts(plan))

    def decoding_parts(self, plan: Plan) -> list[Engine]:
        """Return the decoding step, and the encoder if there is one, each built like any other model."""
        if plan.model.is_python:
            plans = step_plans(plan)
        else:
            encoder = encoder_path(Path(plan.model.read_from[0] if plan.model.read_from else "-"))
            plans = [plan, *([replace(plan, model=load(encoder), identity="")] if encoder.exists() else [])]
        built = [self.build(part) for part in plans]
        if not all(isinstance(part, Engine) for part in built):
            raise Unsupported(f"A {self.name} engine cannot be saved.")
        return built  # type: ignore[return-value]

    def check_file(self, model: Model, original: LanguageOriginal) -> FileCheck:
        """Hold the tokenizer and settings of a file that `holds_tokenizer` against its original's, in a worker."""
        return FileCheck()

    def module(self, plan: Plan) -> torch.nn.Module:
        """Return a fresh torch module at the plan's precision, on its device."""
        return prepare(plan if plan.target.reduced or not plan.model.is_engine else plan.unconverted())

    def check(self, model: Model, precision: str, device: str) -> None:
        """Raise `Unavailable` or `Unsupported` if that is known without building."""
        for module in self.requires:
            require(module)
        require_device(device)
        if device.partition(":")[0] not in self.devices:
            raise Unsupported(f"{self.name} runs on {' and '.join(self.devices)} only")
        if precision not in self.precisions:
            choices = [name for name in self.precisions if name in PRECISIONS]
            raise Unsupported(f"{self.name} has no {precision}; it has {', '.join(choices)}")
        if precision_of(precision).tf32 and device == "cpu":
            raise Unsupported("tf32 exists only on NVIDIA GPUs")
        if precision == "fp8" and (device == "cpu" or torch.cuda.get_device_capability(device) < (8, 9)):
            raise Unsupported("fp8 needs an NVIDIA GPU of the Ada or Hopper generation, or a later one")
        if model.obstacle:
            raise Unsupported(model.obstacle)
        if not self.takes(model):
            raise Unsupported(f"{self.name} cannot take {model.description}")
        if model.device and precision_of(precision).reduced:
            raise Unsupported(f"{model.description} is compiled already, so its precision cannot change")

    def stored_bytes(self, layer: WeightLayer, to: Format | None) -> float:
        """Return about what a layer's rounded weights take in this backend's file."""
        return stored_bytes(layer, to)

    def suffix(self, model: Model) -> str:
        """Return the suffix of a saved engine, which is empty if it cannot be saved."""
        return self.file_format.suffixes[0] if self.file_format else ""

    def is_reference(self, model: Model) -> bool:
        """Say whether this backend at fp32 is the very thing that `model` is judged against."""
        return False

    def graph(self, model: Model, sample: Sample) -> Graph | None:
        """Return the nodes of a file in this backend's own format, so that `explain` can match them to an original."""
        return None

    def imports(self, model: Model, precision: str) -> tuple[str, ...]:
        """Return what workers should have imported already: modules, or `module:function` to call."""
        return DISPATCH_IMPORTS


class TorchBackend(Backend):
    """A backend that runs a torch module. Its int8 activations come from torchao."""

    precisions: tuple[str, ...] = (*Backend.precisions, *AUTOCAST, *WEIGHTS_ONLY, "fp8", "as_is")
    mixed = (*Backend.mixed, *WEIGHTS_ONLY, "fp8")

    def check(self, model: Model, precision: str, device: str) -> None:
        super().check(model, precision, device)
        target = precision_of(precision)
        if target.activations and not target.by_layer:
            require("torchao")
        if target.quantised and not model.is_python:
            raise Unsupported(f"{self.name} quantises the layers of a Python model, not {model.description}")
        if target.autocast and not model.is_python:
            raise Unsupported(f"autocast is for a Python model, and {model.description} has its types built in")


def require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"{module} is not installed: pip install {module}")

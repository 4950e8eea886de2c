"""A runtime's two moves in decoding: start a batch with an empty cache, and take a step that writes into it."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from workbench.backends.decoding.decoding_step import DecodingStep, Encoder, Tensors, cache_shapes
from workbench.backends.engines import torch_trace
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.probe import watch
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving, unsaved_torch_settings
from workbench.backends.engines.weights import count_weights, module_bytes
from workbench.backends.torch_conversion.export import module_path
from workbench.core.arithmetic import arithmetic
from workbench.core.errors import Unsupported
from workbench.core.file_formats import FileFormat
from workbench.core.recipe import ROOT
from workbench.core.signature import Inputs
from workbench.loaders.language import encoder_path
from workbench.loaders.model import Model
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

BuildParts = Callable[[], list[Engine]]  # the step and any encoder, as engines of their own


class Decoder(abc.ABC):
    """A decoder is all that greedy search needs of a runtime. What `step` returns lasts until the next step."""

    on_torch_threads = True  # false if the runtime has its own pool of threads
    quantises_activations = False  # true if its kernels do that even where only the weights were asked for
    file_format: FileFormat | None = None  # the format that it is saved in, unless it has engines that know that
    file: Model | None = None  # the file that it runs, if that holds a tokenizer of its own

    def __init__(self, plan: Plan) -> None:
        self.plan, self.device = plan, plan.device

    def capacity(self, positions: int) -> int:
        """Return the length of the cache for a batch that needs so many positions."""
        return positions

    @abc.abstractmethod
    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        """Begin a batch with an empty cache. The mask spans the cache, and is 0 only at padding."""

    @abc.abstractmethod
    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        """Return the logits for the last `keep` of `ids`, which follow `offset` places of the cache."""

    @abc.abstractmethod
    def observe(self) -> RanAs: ...

    def uncached(self, ids: torch.Tensor, memory: Tensors, keep: int) -> torch.Tensor:
        """Make one pass over unpadded rows, which reads nothing that an earlier step wrote."""
        self.start(torch.ones_like(ids), memory)
        return self.step(ids, 0, keep)

    def cache_entries(self, start: int, stop: int) -> Tensors:
        """Copy each layer's keys and values at these positions. A runtime that hides its cache returns none.

        Such a cache is still checked by its logits, but a fault cannot be traced to a layer.
        """
        return []

    def encode(self, inputs: Inputs) -> Tensors:
        raise Unsupported("this backend does not decode a model that has an encoder")

    def simulation(self) -> "Decoder | None":
        """See `Engine.simulation`. The methods below are also those of the engine that holds this decoder."""
        return None

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        return real

    def weight_bytes(self) -> int | None:
        return None

    def save(self, path: Path) -> None:
        raise Unsupported("This backend's decoder cannot be saved.")

    def serving(self) -> Serving:
        """Return the code for a bundle's check.py.

        Beside `load`, it defines `follow(step, prompt, tokens, memory)`, which yields the logits of each step.
        """
        raise Unsupported("This backend's decoder cannot be bundled, since check.py has to hold its cache.")

    def unsaved_settings(self) -> list[str]:
        return []

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        raise Unsupported("This backend's decoder does not report its kernels.")


class TensorCacheDecoder(Decoder):
    """A decoder whose cache is a list of our own tensors, which have a fixed capacity and are written in place."""

    def __init__(self, plan: Plan, shapes: list[tuple[int, int]], dtype: torch.dtype) -> None:
        super().__init__(plan)
        self.cache_shapes, self.dtype = shapes, dtype
        self.cache: Tensors = []
        self.memory: Tensors = []
        self.mask = torch.empty(0)

    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        self.mask, self.memory = mask.to(self.device), memory
        place: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        self.cache = [
            torch.zeros(len(mask), heads, mask.shape[1], width, **place) for heads, width in self.cache_shapes
        ]

    def _arguments(self, ids: torch.Tensor, offset: int, keep: int) -> Inputs:
        places = torch.arange(ids.shape[1] - keep, ids.shape[1], device=self.device)
        inputs: Inputs = {"input_ids": ids.to(self.device).contiguous(), "attention_mask": self.mask}
        inputs |= {"offset": torch.tensor([offset], device=self.device), "keep": places, "cache": self.cache}
        return inputs | ({"memory": self.memory} if self.memory else {})

    def cache_entries(self, start: int, stop: int) -> Tensors:
        return [x[:, :, start:stop].clone() for x in self.cache]

    @abc.abstractmethod
    def parts(self) -> list[Engine]:
        """Return the step, and the encoder if there is one, as engines that can be saved."""

    def save(self, path: Path) -> None:
        for part, place in zip(self.parts(), (path, encoder_path(path)), strict=False):
            part.write(place)


class ModuleDecoder(TensorCacheDecoder):
    """A decoder around anything that takes a transformers model's own arguments."""

    with_gradients = False  # `explain` turns this on for a search that needs gradients.

    def __init__(self, plan: Plan, function: Callable[..., Any], provider: str, parts: BuildParts) -> None:
        original = plan.model.source  # type: ignore[attr-defined]
        self.step_module, self._encoder = DecodingStep(function, original), Encoder(function, original)
        self._provider, self._parts, self.fused = provider, parts, False
        super().__init__(plan, cache_shapes(self.step_module, plan.placed(plan.example)), plan.dtype)

    def _call(self, function: Callable[..., Any], inputs: Inputs) -> Any:
        with (
            torch.set_grad_enabled(self.with_gradients),
            arithmetic(self.device, self.plan.precision, self.plan.threads),
        ):
            return function(**inputs)

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        return self._call(self.step_module, self._arguments(ids, offset, keep))["logits"]

    def uncached(self, ids: torch.Tensor, memory: Tensors, keep: int) -> torch.Tensor:
        given = {"attention_mask": torch.ones_like(ids, device=self.device), "cache": [], "memory": memory}
        return self._call(self.step_module, self._arguments(ids, 0, keep) | given)["logits"]

    def encode(self, inputs: Inputs) -> Tensors:
        return self._call(self._encoder, self.plan.placed(inputs))

    def parts(self) -> list[Engine]:
        return self._parts()

    def observe(self) -> RanAs:
        _, kernels = watch(lambda: self.step_module.first_call(self.plan.placed(self.plan.example)))
        kernels.fused, kernels.weights = self.fused, count_weights(self.step_module)
        if not kernels.products:
            return RanAs(self._provider, self.device, "unknown", caveat="precision not observed")
        return kernels.summary(self._provider, self.device, self.plan.precision)

    def weight_bytes(self) -> int | None:
        return module_bytes(self.step_module) or None

    def unsaved_settings(self) -> list[str]:
        return unsaved_torch_settings(self.plan)

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        torch_trace.label_layers(None if self.fused else self.step_module.model)
        return torch_trace.kernel_times(make_call, calls, self.device, script=False, flat=False)


class ExportedDecoder(TensorCacheDecoder):
    """A decoder around an exported step, which returns a new cache. A subclass has its runtime write it in place."""

    def __init__(self, plan: Plan, parts: list[Engine]) -> None:
        self._parts, signature = parts, getattr(parts[0], "signature", None) or parts[0].plan.model.signature
        assert signature
        specs: list[Any] = [spec for path, spec in signature.specs.items() if path.startswith("cache")]
        super().__init__(plan, [(spec.shape[1], spec.shape[3]) for spec in specs], specs[0].dtype)
        self.on_torch_threads = parts[0].on_torch_threads

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        outputs = self._parts[0](**self._arguments(ids, offset, keep))
        self.cache = outputs["present"]
        return outputs["logits"]

    def encode(self, inputs: Inputs) -> Tensors:
        return [x.contiguous() for x in self._parts[1](**inputs)]

    def parts(self) -> list[Engine]:
        return self._parts

    def observe(self) -> RanAs:
        step = self._parts[0]
        if not step.plan.inputs and self.cache:  # a loaded file has no example of its own
            step.last_call = (), self._arguments(torch.zeros(len(self.mask), 1, dtype=torch.long), 0, 1)
        return step.ran_as

    def simulation(self) -> Decoder | None:
        simulated = [part.simulation() or part for part in self._parts]
        return None if simulated == self._parts else ExportedDecoder(self.plan, simulated)

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        return self._parts[0].simulated_as(real, precision)

    def weight_bytes(self) -> int | None:
        return sum(part.weight_bytes() or 0 for part in self._parts)

    def unsaved_settings(self) -> list[str]:
        return self._parts[0].unsaved_settings()

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        """Name each layer by its path in the model, and not in the step that wraps it."""
        found = self._parts[0].kernel_times(make_call, calls)
        return [x._replace(layers=tuple(module_path(name) or ROOT for name in x.layers)) for x in found]

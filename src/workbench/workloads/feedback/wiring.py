"""Which output of a call becomes which input of the next."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from workbench.core import trees
from workbench.core.errors import InputError, one_line
from workbench.core.signature import Inputs, Spec
from workbench.inputs.reading import from_file
from workbench.judging.pairing import EVERYTHING, partners
from workbench.loaders.model import Model


@dataclass(frozen=True)
class Wiring:
    sources: dict[str, str]  # the name of each input that is fed back -> its output's name or position
    declared: Any  # a file's outputs, which these names refer to even where its reference calls them otherwise
    lone_output: str  # the name of a file's only output

    @classmethod
    def of(cls, feedback: Any, model: Model, first: Inputs) -> Self:
        is_mapping = isinstance(feedback, Mapping) and all(isinstance(x, str | int) for x in feedback.values())
        if not is_mapping or not feedback:
            raise InputError("feedback maps an input's name to an output's name or position, as in {\"state\": 1}.")
        for name in feedback:
            if not _under(trees.tensors(first), str(name)):
                raise InputError(
                    f"feedback names the input {name!r}, but the tensors of the first call are "
                    f"{one_line(', '.join(trees.tensors(first)))}. The first call gives the initial state."
                )
        sources = {str(name): str(source) for name, source in feedback.items()}
        declared = model.signature.outputs if model.signature else None
        return cls(sources, declared, next(iter(getattr(model, "output_names", ())), ""))

    def completed(self, call: Any, first: Inputs, model: Model) -> Any:
        """Fill in the inputs that a later call has left out. The first call's stand in until the stream is run."""
        call = from_file(call, model) if isinstance(call, str | os.PathLike) else call
        fed = {path for name in self.sources for path in _under(trees.tensors(first), name)}
        state = {name: x for name, x in first.items() if (paths := trees.tensors(x, name)) and fed.issuperset(paths)}
        if not isinstance(call, Mapping):
            given = call if isinstance(call, tuple) else (call,)
            others = [name for name in first if name not in state]
            call = dict(zip(others, given, strict=True)) if len(given) == len(others) else call
        return {**call, **state} if isinstance(call, Mapping) else call

    def links(self, inputs: Inputs, outputs: Any) -> dict[str, str]:
        """Return the path of the output for the path of each input that is fed back."""
        template = outputs if self.declared is None else self.declared
        places = partners(outputs, template, EVERYTHING)
        links = {}
        for name, source in self.sources.items():
            targets, found = _under(trees.tensors(inputs), name), self._outputs_called(source, template)
            if len(found) != len(targets):
                counts = f"{len(found)} tensors in the output {source}, and {len(targets)} in the input {name!r}"
                raise InputError(f"feedback finds {counts}.")
            for target, path in zip(targets, found, strict=True):
                links[target] = places.get(path, path)
        return links

    def _outputs_called(self, source: str, outputs: Any) -> list[str]:
        paths = [path for path, leaf in trees.leaves(outputs, "output").items() if leaf is not None]
        tops = list(dict.fromkeys(".".join(path.split(".")[:2]) for path in paths))
        if isinstance(outputs, Mapping):  # A file's own names may hold dots.
            tops = [f"output.{name}" for name, value in outputs.items() if value is not None]
        if found := _under(paths, f"output.{source}") or _under(paths, source):
            return found
        if paths == ["output"] and source == self.lone_output:
            return paths
        if source.removeprefix("-").isdecimal() and -len(tops) <= int(source) < len(tops):
            return _under(paths, tops[int(source)])
        names = one_line(", ".join(path.removeprefix("output.") for path in paths))
        raise InputError(f"feedback names the output {source}, but the outputs are: {names}.")

    def fed(self, inputs: Inputs, outputs: Any) -> Inputs:
        """Return the inputs with their state taken from the outputs of the call before."""
        links, values = self.links(inputs, outputs), trees.tensors(outputs, "output")

        def feed(path: str, leaf: Any) -> Any:
            if path not in links:
                return leaf
            state = values.get(links[path])
            if state is None or state.ndim != leaf.ndim or state.is_floating_point() != leaf.is_floating_point():
                found = "missing" if state is None else Spec.of(state)
                raise InputError(f"feedback cannot give {links[path]}, which is {found}, to {path}: {Spec.of(leaf)}.")
            return state

        return trees.map_leaves(feed, inputs)

    def rounded(self, inputs: Inputs, dtype: torch.dtype) -> Inputs:
        """Return the inputs with only their state rounded to this type."""
        paths = {path for name in self.sources for path in _under(trees.tensors(inputs), name)}

        def round_state(path: str, leaf: Any) -> Any:
            return leaf.to(dtype).to(leaf.dtype) if path in paths and leaf.is_floating_point() else leaf

        return trees.map_leaves(round_state, inputs)


def _under(paths: Any, name: str) -> list[str]:
    return [path for path in paths if path == name or path.startswith(f"{name}.")]

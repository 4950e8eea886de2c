"""The steps of a torch model are its submodules, one level of the call tree at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from workbench.backends.graph import Step, Values
from workbench.core import trees
from workbench.core.arithmetic import arithmetic
from workbench.core.recipe import ROOT
from workbench.diagnosis.experiments import Experiments
from workbench.diagnosis.steps import Piece, Steps, in_place_of, running_line, users_line
from workbench.inputs.arguments import Sample
from workbench.judging import numeric
from workbench.loaders.model import Model
from workbench.loaders.python import TorchModel
from workbench.workloads.tensors.calls import seed


class Layers(nn.Module):
    """Some of a model's modules, at their own paths. Each takes a list of calls and returns a list of outputs."""

    def __init__(self, root: nn.Module, paths: list[str]) -> None:
        super().__init__()
        self.training, self._layer_paths = False, paths
        for path in sorted(paths, key=len):
            holder: Any = self
            *parents, name = path.split(".")
            for parent in parents:
                if not hasattr(holder, parent):
                    holder.add_module(parent, nn.Module().eval())
                holder = holder.get_submodule(parent)
            if not hasattr(holder, name):
                holder.add_module(name, root.get_submodule(path))

    def forward(self, *calls: list[tuple[Any, Any]]) -> Values:
        pairs = zip(self._layer_paths, calls, strict=True)
        return {path: [self.get_submodule(path)(*args, **kwargs) for args, kwargs in made] for path, made in pairs}


class WithLayerOutputs(Model):
    """The whole model, returning the outputs of some of its layers."""

    kind, description = "torch", "a torch model"
    is_python = has_torch_module = True

    def __init__(self, model: Model, paths: list[str]) -> None:
        super().__init__(model.name)
        self.model, self.paths, self.names, self.variadic = model, paths, model.names, model.variadic

    def __content__(self) -> Any:
        return self.model, self.paths

    def module(self, device: str = "cpu") -> nn.Module:
        return _LayerRecorder(self.model.module(device), self.paths)


class _LayerRecorder(nn.Module):
    def __init__(self, root: nn.Module, paths: list[str]) -> None:
        super().__init__()
        self.training, self.root = False, root
        seen: dict[str, list[Any]] = {path: [] for path in paths}
        for path in paths:
            root.get_submodule(path).register_forward_hook(
                lambda _, args, output, path=path: seen[path].append(trees.map_tensors(torch.clone, output))
            )
        self.drain = lambda: {path: [made.pop(0) for _ in range(len(made))] for path, made in seen.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        self.root(*args, **kwargs)
        return self.drain()


class ModuleTree:
    """The reference's call tree. A module's children are those that it calls, wherever they are stored."""

    def __init__(self, experiments: Experiments) -> None:
        self.model, self.judge = experiments.model, experiments.judge
        self.precision, self.failing = experiments.trial.precision, experiments.failing
        self.unhooked, self._device = self.model.module().float(), experiments.reference_device
        self._reusable = None if self.judge.reference.stateful else self._fresh()
        self.children: dict[str, list[str]] = defaultdict(list)
        self.sources: dict[str, str] = {}  # where each module is called
        self.feeds: dict[str, set[str]] = defaultdict(set)  # the modules that take a module's output as it is
        self.index = 0  # the index of the call in progress
        self._survey()

    def _fresh(self) -> nn.Module:
        return self.model.module(self._device).to(self._device).float()

    def _survey(self) -> None:
        stack, made = [""], dict[int, tuple[torch.Tensor, list[str]]]()

        def before(path: str, call: Any) -> None:
            if path not in self.sources:
                self.sources[path] = running_line()
                self.children[stack[-1]].append(path)
            for tensor in trees.tensors(call).values():
                for producer in made.get(id(tensor), (None, ()))[1]:
                    self.feeds[producer].add(path)
            stack.append(path)

        def after(path: str, output: Any) -> None:
            stack.pop()
            for tensor in trees.tensors(output).values():
                made.setdefault(id(tensor), (tensor, []))[1].append(path)

        list(self.run([path for path, _ in self.unhooked.named_modules() if path], before, after, everything=False))

    def run(
        self, paths: list[str], before: Callable[..., Any] | None, after: Callable[..., Any], *, everything: bool
    ) -> Iterator[tuple[int, Any]]:
        """Yield each call's index and outputs: of the failing call and those it depends on, or of `everything`."""
        root = self._fresh() if self._reusable is None else self._reusable
        first = 0 if self._reusable is None or self.judge.reference.random else self.failing
        seed(0)
        with hooks(root, paths, before, after):
            for index in range(len(self.judge.samples)) if everything else range(first, self.failing + 1):
                self.index = index
                given = trees.cast(self.judge.samples[index].inputs, torch.float32)
                with torch.no_grad(), arithmetic(self._device, "fp32"):
                    inputs = trees.map_tensors(lambda x: trees.clone(x, self._device), given)
                    outputs = trees.to_host(self.model.call(root, inputs))
                yield index, outputs

    def units(self, height: int, path: str = "") -> list[str]:
        """Return the largest modules that have at most `height` levels of modules inside them."""
        if path and self.height(path) <= height:
            return [path]
        return [unit for child in self.children[path] for unit in self.units(height, child)]

    def height(self, path: str = "") -> int:
        return max((1 + self.height(child) for child in self.children[path]), default=0)

    def root(self) -> tuple[Step, Piece]:
        source = getattr(self.model, "source", None)
        step = Step(ROOT, type(source).__name__, [""], definition(getattr(source, "forward", source)))
        return step, Piece(self.model, self.judge.samples, self.judge.reference.outputs)


@contextmanager
def hooks(
    root: nn.Module, paths: list[str], before: Callable[..., Any] | None, after: Callable[..., Any]
) -> Iterator[None]:
    with ExitStack() as handles:
        for path in paths:
            module = root.get_submodule(path)
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if before:
                hook = lambda _, *call, path=path: before(path, call)  # noqa: E731
                handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            handles.enter_context(module.register_forward_hook(lambda _, args, output, path=path: after(path, output)))
        yield


def definition(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return users_line([(code.co_filename, code.co_firstlineno)]) if code else ""


class ModuleSteps(Steps):
    def __init__(self, tree: ModuleTree, paths: list[str]) -> None:
        self.tree = tree
        self.calls: list[Values] = [defaultdict(list) for _ in tree.judge.samples]
        self.values = [defaultdict(list) for _ in tree.judge.samples]
        before = lambda path, call: self.calls[tree.index][path].append(trees.to_host(call))  # noqa: E731
        after = lambda path, output: self.values[tree.index][path].append(trees.to_host(output))  # noqa: E731
        list(tree.run(paths, before, after, everything=True))
        self.steps = []
        for path in (path for path in paths if path in self.calls[tree.failing]):
            module = tree.unhooked.get_submodule(path)
            source = definition(module.forward) or tree.sources[path]
            self.steps.append(Step(path, type(module).__name__, [path], source, weights=list(module.parameters())))
            # One build takes one form of call. A call of another form is replaced by the failing one, and not judged.
            for calls, values in zip(self.calls, self.values, strict=True):
                if _form(calls[path]) != _form(self.calls[tree.failing][path]):
                    calls[path], values[path] = self.calls[tree.failing][path], self.values[tree.failing][path]

    def piece(self, groups: list[list[Step]]) -> Piece:
        paths = [step.layer for group in groups for step in group]
        samples = [
            Sample(sample.label, {f"calls_{n}": calls[path] for n, path in enumerate(paths)})
            for sample, calls in zip(self.tree.judge.samples, self.calls, strict=True)
        ]
        model = TorchModel(Layers(self.tree.unhooked, paths), paths[0])
        return Piece(model, samples, [{path: values[path] for path in paths} for values in self.values])

    def effect(self, got: list[Values]) -> numeric.Deviation:
        tree, counts = self.tree, Counter[tuple[int, str]]()

        def after(path: str, output: Any) -> Any:
            call = counts[tree.index, path]
            counts[tree.index, path] += 1
            if tree.index != tree.failing or call >= len(got[tree.index][path]):
                return output
            ours, theirs = (trees.leaves(side[tree.index][path][call]) for side in (got, self.values))
            return trees.map_leaves(lambda key, now: _with_error(now, ours.get(key, now), theirs.get(key)), output)

        try:
            *_, (_, outputs) = tree.run(list(got[tree.failing]), None, after, everything=False)
        except Exception as error:  # the wrong value broke the model outright
            return numeric.Deviation(str(error), float("inf"))
        return tree.judge.one(outputs, tree.precision, tree.failing)


def _with_error(now: Any, got: Any, want: Any) -> Any:
    """Add the layer's own error to its output, which keeps whatever errors earlier layers have made."""
    if not all(isinstance(x, torch.Tensor) for x in (now, got, want)):
        return now
    got, want = in_place_of(now, got), want.to(now.device)
    if not now.is_floating_point() or not now.shape == got.shape == want.shape:
        return got
    return in_place_of(now, torch.where((got - want).isfinite(), now + (got - want), got))


def _form(calls: Any) -> Any:
    return [
        (path, (x.ndim, x.dtype) if isinstance(x, torch.Tensor) else repr(x)) for path, x in trees.leaves(calls).items()
    ]

"""TorchScript files and TorchScript IR text."""

import io
import re
from pathlib import Path
from typing import Any

import torch

from workbench.core import torch_compat
from workbench.core.codes import Code, Note
from workbench.core.errors import WorkbenchError, one_line
from workbench.core.file_formats import FileFormat
from workbench.core.files import first_bytes
from workbench.core.signature import ANY_SIZE, METADATA_KEY, Inputs, Signature, Spec
from workbench.core.torch_compat import jit_load
from workbench.loaders import ir_syntax
from workbench.loaders.identify import archive_members
from workbench.loaders.interpreter import Interpreter
from workbench.loaders.model import Model

_IR = re.compile(r"\ufeff?(\s*#.*\n)*\s*graph\s*\(")


class ScriptModel(Model):
    kind = "torchscript"
    description = "a TorchScript model"
    is_scripted = has_torch_module = True

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(name)
        self.data = data
        extra = {METADATA_KEY: b""}
        try:
            script = jit_load(io.BytesIO(data), map_location="cpu", _extra_files=extra)
        except (RuntimeError, ValueError) as error:
            raise WorkbenchError(
                f"torch {torch.__version__} cannot load the TorchScript file {name}: {one_line(error).rstrip('.')}. "
                "If it is too old, save it again from its source with a current torch."
            ) from None
        if not hasattr(script, "forward"):
            raise WorkbenchError(f"{name} is TorchScript without a forward method.")
        self.training = any(getattr(module, "training", False) for module in script.modules())
        if extra[METADATA_KEY]:  # an engine that the workbench saved, which takes flat tensors
            self.signature = Signature.from_json(extra[METADATA_KEY])
        else:
            self._format = _coarsest_format(str(script.inlined_graph))
        self.flat = self.signature is not None
        self.names = self.signature.names if self.signature else [x.name for x in script.forward.schema.arguments[1:]]
        self.defaults = {x.name: x.default_value for x in script.forward.schema.arguments if x.has_default_value()}

    @classmethod
    def of(cls, script: Any) -> "ScriptModel":
        return cls(script.save_to_buffer(), getattr(script, "original_name", None) or script.name)

    def __content__(self) -> bytes:
        return self.data

    def script(self, device: str = "cpu") -> Any:
        """Return a fresh copy for TorchScript's own interpreter."""
        return jit_load(io.BytesIO(self.data), map_location=device)

    def module(self, device: str = "cpu") -> torch.nn.Module:
        script = self.script()
        return Interpreter(script.inlined_graph, script)

    def notes(self) -> list[str]:
        return [Note("The model was saved in train mode, and was left so.", Code.TRAIN_MODE)] if self.training else []


class IrModel(ScriptModel):
    description = "TorchScript IR"

    def __init__(self, text: str, name: str = "graph") -> None:
        Model.__init__(self, name)
        self.text = "\n".join(text.lstrip("\ufeff").splitlines()) + "\n"
        self.data, self.training = self.text.encode(), False
        graph = self.graph()
        self.names = [value.debugName() for value in graph.inputs()]
        self.names = [name if name.isidentifier() else f"input_{name.replace('.', '_')}" for name in self.names]
        self.hints = {name: _spec(value.type()) for name, value in zip(self.names, graph.inputs(), strict=True)}
        declared = {name: spec.dtype for name, spec in self.hints.items() if spec}
        self.fixed_types = {name: x for name, x in declared.items() if x in (torch.double, torch.half, torch.bfloat16)}
        ir_syntax.check_operators(self.text, graph)

    @classmethod
    def read(cls, path: Path) -> "IrModel":
        return cls(path.read_text(encoding="utf-8-sig", errors="replace"), path.name)

    def place_of_failure(self, inputs: Inputs) -> str:
        line = ir_syntax.failing_line(self.text, [inputs[name] for name in self.names if name in inputs])
        return f"line {line}, `{self.text.splitlines()[line - 1].strip()}`" if line else ""

    def graph(self) -> Any:
        graph = ir_syntax.parse(self.text)
        if len(list(graph.outputs())) > 1:
            graph.makeMultiOutputIntoTuple()
        return graph

    def script(self, device: str = "cpu") -> Any:
        return torch_compat.function_from_graph("forward", self.graph())

    def module(self, device: str = "cpu") -> torch.nn.Module:
        return Interpreter(self.graph())


def _coarsest_format(graph: str) -> str:
    """Name the precision of a graph by the operators that torch's own quantiser has left in it."""
    operators = re.findall(r"= quantized::(\w+)", graph)
    if any(re.search("[24]bit", name) for name in operators):
        return "int4_weights"
    if not all(name.endswith("fp16") for name in operators):
        return "int8"
    return "fp16" if operators else "fp32"


def _spec(kind: Any) -> Spec | None:
    if not isinstance(kind, torch.TensorType) or kind.dim() is None:
        return None
    return Spec(kind.dtype(), tuple(ANY_SIZE if size is None else size for size in kind.varyingSizes() or ()))


def is_ir(text: str) -> bool:
    return bool(_IR.match(text))


def _holds_ir(path: Path) -> bool:
    return is_ir(first_bytes(path).decode(errors="replace"))


def _recognises(path: Path) -> bool:
    return "constants.pkl" in archive_members(path) or _holds_ir(path)


def _read(path: Path) -> ScriptModel:
    return IrModel.read(path) if _holds_ir(path) else ScriptModel(path.read_bytes(), path.name)


# torch gives each of its three suffixes to several formats.
TORCHSCRIPT = FileFormat("TorchScript", (".pt", ".pth", ".pt2", ".ts", ".torchscript"), _recognises, _read)

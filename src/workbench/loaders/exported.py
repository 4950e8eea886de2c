"""Programs saved by `torch.export.save`."""

import io
import re
from pathlib import Path
from typing import Any

import torch

from workbench.core import trees
from workbench.core.errors import WorkbenchError, one_line, root_cause
from workbench.core.file_formats import FileFormat
from workbench.core.precisions import precision_of
from workbench.core.signature import METADATA_KEY, Signature, Spec
from workbench.core.torch_compat import is_dtype_assertion, pytree
from workbench.loaders.identify import archive_members
from workbench.loaders.model import Model


class ExportedModel(Model):
    kind = "exported"
    description = "an exported program"
    has_torch_module = True
    signature: Signature

    def __init__(self, data: bytes, name: str) -> None:
        super().__init__(name)
        self.data = data
        extra: dict[str, Any] = {METADATA_KEY: ""}
        try:
            program = torch.export.load(io.BytesIO(data), extra_files=extra)
        except Exception as error:
            raise WorkbenchError(
                f"torch {torch.__version__} cannot load the exported program {name}: {one_line(root_cause(error))}"
            ) from None
        self.flat = bool(extra[METADATA_KEY])
        if self.flat:
            self.signature = Signature.from_json(extra[METADATA_KEY])
            if precision_of(self.stored_at).quantised:  # Around its quantised layers, it may compute in bf16.
                self.fixed_types = {
                    path: x.dtype for path, x in self.signature.specs.items() if x.dtype == torch.bfloat16
                }
        else:
            args, kwargs = pytree.tree_unflatten(input_specs(program), program.call_spec.in_spec)
            recorded = program.module_call_graph[0].signature
            names = list(recorded and recorded.forward_arg_names or [])[: len(args)]
            names = names if len(names) == len(args) else [f"input_{index}" for index in range(len(args))]
            inputs = dict(zip(names, args, strict=True)) | kwargs
            self.signature, self.by_position = Signature(list(inputs), trees.leaves(inputs)), len(args)
            self.template = inputs
        self.names = self.signature.names

    @classmethod
    def of(cls, program: torch.export.ExportedProgram) -> "ExportedModel":
        buffer = io.BytesIO()
        torch.export.save(program, buffer)
        return cls(buffer.getvalue(), "exported program")

    def __content__(self) -> bytes:
        return self.data

    def module(self, device: str = "cpu") -> torch.nn.Module:
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(torch.export.load(io.BytesIO(self.data)), device)
        for node in list(program.graph.nodes):  # these pin the dtypes, and would forbid any other precision
            if is_dtype_assertion(node.target):
                program.graph.erase_node(node)
        return program.module()


def input_specs(program: torch.export.ExportedProgram) -> list[Any]:
    """Return a Spec or a constant for each of the program's flat inputs."""
    kinds = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    values = [node.meta.get("val") for node, spec in kinds if spec.kind.name == "USER_INPUT"]
    return [Spec.of(value) if isinstance(value, torch.Tensor) else value for value in values]


def _recognises(path: Path) -> bool:
    return any(re.fullmatch(r"models/.*\.json|serialized_exported_program\.json", x) for x in archive_members(path))


def _read(path: Path) -> ExportedModel:
    return ExportedModel(path.read_bytes(), path.name)


EXPORTED = FileFormat("an exported program", (".pt2", ".pt", ".pth"), _recognises, _read)

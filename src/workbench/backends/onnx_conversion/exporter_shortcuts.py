"""Spare torch's ONNX exporter and its optimiser the work that they repeat in each block of a deep model.

The shortcuts reach into private parts of those libraries. Where a version lacks one, the export takes the long way.
"""

import contextlib
import functools
import gc
import importlib
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from workbench.backends.torch_conversion import repeated_calls
from workbench.core.torch_compat import small_sizes_stay_dynamic

_EXPORTER = "torch.onnx._internal.exporter"
_log = logging.getLogger(__name__)


def _private(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@contextlib.contextmanager
def tracing_each_call_once(program: torch.export.ExportedProgram) -> Iterator[None]:
    """Replace the step in which the exporter decomposes this program and promotes its types."""
    core, step = importlib.import_module(f"{_EXPORTER}._core"), "_prepare_exported_program_for_export"
    whole: Any = getattr(core, step, None)

    def prepare(given: torch.export.ExportedProgram, **settings: Any) -> torch.export.ExportedProgram:
        try:
            if given is program and repeated_calls.is_repetitive(program):
                return _prepared(program, settings["registry"])
        except Exception as error:  # If the model is at fault, torch's own way gives the error that explains it.
            _log.debug("The whole program is traced again: %r", error)
        return whole(given, **settings)

    with mock.patch.object(core, step, prepare) if whole else contextlib.nullcontext():
        yield


def _prepared(program: torch.export.ExportedProgram, registry: Any) -> torch.export.ExportedProgram:
    """This follows torch's own step, and `run_decompositions` inside it."""
    tables, passes = (importlib.import_module(f"{_EXPORTER}.{name}") for name in ("_decomp", "_fx_passes"))
    table = tables.create_onnx_friendly_decomposition_table(set(tables.get_onnx_implemented_overloads(registry)))
    composite, table = _private("torch.export.exported_program", "_split_decomp_table_to_cia_and_python_decomp")(table)

    def finish(trace: torch.fx.GraphModule) -> None:
        passes.insert_type_promotion_nodes(trace)
        passes.remove_assertion_nodes(trace)

    with (
        small_sizes_stay_dynamic(True),
        _private("torch.export.exported_program", "_override_composite_implicit_decomp")(composite),
        _private("torch.export._trace", "_ignore_backend_decomps")(),
        _private("torch._dispatch.python", "enable_python_dispatcher")(),
        torch.no_grad(),
    ):
        return repeated_calls.decomposed(program, table, finish)


@contextlib.contextmanager
def trying_only_rules_that_can_match() -> Iterator[None]:
    """The optimiser sets up a match of each of its rules at each node, although most start at another operator."""
    from onnxscript.rewriter import RewriteRule

    attempt = RewriteRule.try_rewrite

    @functools.cache
    def first_operator(rule: Any) -> str | None:
        with contextlib.suppress(AttributeError, KeyError, IndexError, TypeError):
            return vars(rule)["_target_pattern"].output_nodes[0].op_identifier()[1]
        return None

    def try_rewrite(rule: Any, model: Any, graph: Any, node: Any, **settings: Any) -> Any:
        can_match = first_operator(rule) in (None, node.op_type)
        return attempt(rule, model, graph, node, **settings) if can_match else None

    with mock.patch.object(RewriteRule, "try_rewrite", try_rewrite):
        yield


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """A trace makes millions of objects that live until it ends, and each full collection walks them all in vain."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

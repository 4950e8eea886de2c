"""Errors in TorchScript IR, with their line. torch's parser numbers none, misses some, and cannot place others."""

import copy
import difflib
import re
from collections.abc import Iterator
from typing import Any

import torch

from workbench.core import torch_compat
from workbench.core.errors import WorkbenchError

_STATEMENT = re.compile(r"\s*(?P<outputs>[^=#]*)= *(?P<kind>\w+::\w+)(?P<rest>.*)")
# Those that the interpreter runs itself, so that they have no schema.
_BUILT_IN = [
    f"prim::{name}"
    for name in (
        *("Constant", "ConstantChunk", "If", "Loop", "Uninitialized", "GetAttr", "SetAttr", "isinstance", "Enter"),
        *("ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "TupleSlice", "DictConstruct", "Exit"),
        *("CallFunction", "CallMethod", "CreateObject", "unchecked_cast", "tolist", "fork", "BroadcastSizes"),
    )
]


def _bad(line: int | None, problem: str) -> WorkbenchError:
    return WorkbenchError(f"Bad IR{f' at line {line}' if line else ''}: {problem}")


def parse(text: str) -> Any:
    try:
        return torch_compat.parse_ir(text, True)
    except (RuntimeError, IndexError, ValueError) as error:
        message = str(error).strip()
    marked = _marked_line(text, message)
    if (slip := next(_slips(text), None)) and slip[0] <= (marked or slip[0]):
        raise _bad(*slip)
    if not marked and (line := _first_refused_line(text)) and "schema->returns()" in message:
        raise _bad(line, "it names more outputs than the operator gives.")
    raise _bad(marked or _first_refused_line(text), message)


def _marked_line(text: str, message: str) -> int | None:
    """The parser often quotes and underlines the line at fault."""
    quoted = re.search(r"((?:.*\n){1,2}) *~+ <--- HERE", message)
    for context in (quoted[1], quoted[1].splitlines()[-1]) if quoted else ():
        if context in text:
            return text[: text.index(context) + len(context) - 1].count("\n") + 1
    return None


def _first_refused_line(text: str) -> int | None:
    """Return the first statement at which the graph so far no longer parses."""
    lines = text.splitlines()
    statements = [(n, line) for n, line in enumerate(lines, 1) if _STATEMENT.match(line)]
    for number, line in statements:
        indent = statements[0][1][: _indent(statements[0][1])]
        if _indent(line) == len(indent) and not re.search(r"prim::(If|Loop)\b", line):
            try:
                torch_compat.parse_ir("\n".join([*lines[:number], f"{indent}return ()\n"]), True)
            except (RuntimeError, IndexError, ValueError):
                return number
    return None


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _slips(text: str) -> Iterator[tuple[int, str]]:
    """Return the usual slips of the hand, in the order of their lines."""
    code = ((n, re.sub(r'"(\\.|[^"])*"', '""', line).partition("#")[0]) for n, line in enumerate(text.splitlines(), 1))
    lines = [(number, line.rstrip()) for number, line in code if line.strip()]
    for number, line in lines:
        statement, returns = _STATEMENT.match(line), line.lstrip().startswith("return")
        if odd := re.search(r"[^\x00-\x7f]", line):
            advice = 'Use straight quotes, as in "floor".' if odd[0] in "“”‘’„" else "Type it again in plain ASCII."
            yield number, f"it has the character {odd[0]!r}. {advice}"
        elif number == lines[0][0]:
            if not line.lstrip().startswith("graph") or not line.endswith((":", ",", "(")):
                yield number, "a graph starts like `graph(%x : Tensor):`, with the colon."
        elif (statement or returns) and _indent(line) <= _indent(lines[0][1]):
            yield number, "it must be indented under `graph(...):`."
        elif statement and not statement["rest"].endswith(")"):
            yield number, f"{statement['kind']} must end with its inputs in parentheses, or with () if it has none."
        elif returns and not re.fullmatch(r"\s*return *\(.*\)", line):
            yield number, "the outputs go in parentheses, as in `return (%y)`."
    if lines and not any(line.lstrip().startswith("return") for _, line in lines):
        yield lines[-1][0], "the graph ends without a line like `return (%y)`."


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _numbered_nodes(text: str, graph: Any) -> Iterator[tuple[Any, int | None]]:
    found = ((n, _STATEMENT.match(line)) for n, line in enumerate(text.splitlines(), 1))
    statements = [(number, statement["kind"]) for number, statement in found if statement]
    for node in _nodes(graph):
        place = next((x for x in statements if x[1] == node.kind()), None)
        if place:
            statements.remove(place)
        yield node, place and place[0]


def failing_line(text: str, arguments: list[Any]) -> int | None:
    """Return the line of the first statement that raises. For one inside a branch or a loop, that is its first line."""
    whole = parse(text)
    lines = dict(_numbered_nodes(text, whole))
    for count, node in enumerate(whole.nodes(), 1):
        graph = parse(text)
        nodes = list(graph.nodes())
        for _ in list(graph.outputs()):
            graph.eraseOutput(0)
        for later in reversed(nodes[count:]):
            later.destroy()
        for value in nodes[count - 1].outputs():
            graph.registerOutput(value)
        graph.makeMultiOutputIntoTuple()
        try:
            torch_compat.function_from_graph("forward", graph)(*copy.deepcopy(arguments))
        except Exception:
            return lines[node] if count > 1 or node.kind() != "prim::Constant" else None  # A constant cannot fail.
    return None


def check_operators(text: str, graph: Any) -> None:
    """Check the operators now, since a fault that the parser lets through would later be blamed on the inputs, or on a
    backend.
    """
    for node, line in _numbered_nodes(text, graph):
        if problem := _problem(node):
            raise _bad(line, problem)
    if not list(graph.outputs()):
        raise _bad(len(text.rstrip().splitlines()), "the graph returns nothing.")


def _problem(node: Any) -> str:
    kind, schemas = node.kind(), torch_compat.operator_schemas(node.kind())
    if kind == "prim::Constant":
        return _constant_problem(node)
    if kind.startswith("prim::") and not schemas and kind not in _BUILT_IN:
        close = difflib.get_close_matches(kind, _BUILT_IN, 1, 0.8)
        return f"there is no operator {kind}.{f' Did you mean {close[0]}?' if close else ''}"
    if kind.startswith("prim::"):
        return ""
    if node.schema() == "(no schema)":
        types, known = ", ".join(str(x.type()) for x in node.inputs()), "".join(f"\n  {x}" for x in schemas)
        return f"there is no operator {kind}({types}).{f' It takes:{known}' if known else ''}"
    schema = next((x for x in schemas if str(x) == node.schema()), None)
    if schema and not node.schema().endswith("...") and len(schema.returns) != node.outputsSize():
        return f"it names {node.outputsSize()} of the {len(schema.returns)} outputs of {schema}."
    return ""


def _constant_problem(node: Any) -> str:
    declared = node.output().type() if node.outputsSize() == 1 else None
    if declared is None:
        return "prim::Constant has one output."
    if not isinstance(declared, torch.IntType | torch.FloatType | torch.BoolType | torch.StringType):
        return ""
    if not node.hasAttribute("value"):
        return f"a constant of type {declared} needs a value, as in prim::Constant[value=1]()."
    holds, wanted = node.kindOf("value"), {"int": "i", "bool": "i", "float": "if", "str": "s"}[str(declared)]
    return "" if holds in wanted else f"the constant's value is not of type {declared}."

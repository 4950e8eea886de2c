"""The source's syntax trees, and for each rule a function that yields the nodes which break it."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src/workbench"
TREES = {str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in sorted(SOURCE.rglob("*.py"))}
NODES = {file: list(ast.walk(tree)) for file, tree in TREES.items()}
EVERY_NODE = [node for nodes in NODES.values() for node in nodes]
STATUSES = {"agrees", "differs", "failed", "unchecked", "unsupported", "unavailable"}


def breaches(rule, *exempt):
    """Return the places that break a rule, outside the files and folders that are exempt."""
    files = [file for file in NODES if not file.startswith(exempt)]
    return [f"{file}:{node.lineno}: {ast.unparse(node)[:70]}" for file in files for node in rule(NODES[file])]


def name_of(node):
    """Return the last name of a variable, an attribute, an argument or a definition."""
    return next((getattr(node, part) for part in ("id", "attr", "arg", "name") if hasattr(node, part)), None)


def imported_by(node):
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def import_graph():
    """Map each module to those that it imports, whether at its top, in a function or only for type checking."""
    modules = {
        f"workbench/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", "."): nodes
        for file, nodes in NODES.items()
    }
    graph = {}
    for module, nodes in modules.items():
        names = {name if name in modules else name.rpartition(".")[0] for node in nodes for name in imported_by(node)}
        graph[module] = (names & modules.keys()) - {module}
    return graph


def assignments(nodes):
    """Yield (target, value) for each assignment and keyword argument."""
    for node in nodes:
        if isinstance(node, ast.keyword):
            yield node, node.value
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            yield node.target, node.value
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    yield from zip(target.elts, node.value.elts, strict=False)
                else:
                    yield target, node.value


def is_status(node):
    if isinstance(node, ast.IfExp):
        return is_status(node.body) or is_status(node.orelse)
    if isinstance(node, ast.BoolOp):
        return any(map(is_status, node.values))
    return isinstance(node, ast.Constant) and node.value in STATUSES


def text_without_encoding(nodes):
    """Yield the calls that would read or write text in the system's own encoding, which on Windows is not UTF-8."""
    for node in (x for x in nodes if isinstance(x, ast.Call)):
        keywords, name = {x.arg for x in node.keywords}, name_of(node.func)
        modes = [x.value for x in node.args if isinstance(x, ast.Constant) and x.value in ("r", "w", "a")]
        is_text = (name, len(node.args)) in (("read_text", 0), ("write_text", 1)) or (name == "open" and modes)
        is_text = is_text or (name in ("run", "check_output", "Popen") and "text" in keywords)
        if is_text and "encoding" not in keywords:
            yield node


def assigned_statuses(nodes):
    yield from (target for target, value in assignments(nodes) if name_of(target) == "status" and is_status(value))
    for node in nodes:
        if isinstance(node, ast.Call) and name_of(node.func) in ("Verdict", "Result", "Setting"):
            yield from filter(is_status, node.args)


def is_private(name):
    """IPython's hooks end with an underscore too, and a named tuple's methods are public."""
    return name.startswith("_") and not name.endswith("_") and name not in ("_replace", "_asdict", "_fields")


def members_of(cls):
    declared = {name_of(getattr(node, "target", node)) for node in cls.body}
    declared |= {name_of(target) for target, _ in assignments(cls.body)}
    attributes = [node for node in ast.walk(cls) if isinstance(node, ast.Attribute)]
    return declared | {x.attr for x in attributes if isinstance(x.ctx, ast.Store) and name_of(x.value) == "self"}


CLASSES = [node for node in EVERY_NODE if isinstance(node, ast.ClassDef)]
OUR_NAMES = {name for cls in CLASSES for name in members_of(cls)}
OUR_NAMES |= {name_of(node) for tree in TREES.values() for node in tree.body}
OUR_NAMES |= {name_of(target) for tree in TREES.values() for target, _ in assignments(tree.body)}


def private_accesses(nodes):
    """A name that the workbench does not define is a library's. A class may use its own names on its own copies."""
    inside_its_class = set()
    for cls in (node for node in nodes if isinstance(node, ast.ClassDef)):
        members = members_of(cls)
        inside_its_class |= {x for x in ast.walk(cls) if isinstance(x, ast.Attribute) and x.attr in members}
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr in OUR_NAMES:
            owner = ast.unparse(node.value)
            if owner not in ("self", "cls", "super()", "os") and node not in inside_its_class:
                yield node
        elif isinstance(node, ast.Call) and name_of(node.func) in ("getattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if name in OUR_NAMES - {None} and is_private(name) and name_of(node.args[0]) != "self":
                yield node
        elif any(x.startswith("workbench.") and is_private(x.rpartition(".")[2]) for x in imported_by(node)):
            yield node


def flags_in(nodes):
    """Return the names that are annotated as bool."""
    annotated = [(x, getattr(x, "annotation", None) or getattr(x, "returns", None)) for x in nodes]
    return {name_of(getattr(node, "target", node)) for node, annotation in annotated if name_of(annotation) == "bool"}


FLAGS = flags_in(EVERY_NODE) | {"bool", "any", "all", "isinstance", "hasattr", "startswith", "endswith"}


def is_condition(node, flags):
    if isinstance(node, ast.BoolOp):
        return is_condition(node.values[-1], flags)
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.op, ast.Not)
    return isinstance(node, ast.Compare) or name_of(node.func if isinstance(node, ast.Call) else node) in flags


def is_sequence(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return is_text or isinstance(node, ast.JoinedStr | ast.List | ast.ListComp | ast.Tuple)


def products_with_conditions(nodes):
    """A tensor may be multiplied by a comparison, which is then a mask, but nothing is multiplied by a plain bool."""
    flags = FLAGS | {name_of(target) for target, value in assignments(nodes) if is_condition(value, FLAGS)}
    sequences = {x.id for x, value in assignments(nodes) if isinstance(x, ast.Name) and is_sequence(value)}
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            is_plain_bool = ast.unparse(node.right).startswith(("bool(", "any(", "all(", "not "))
            is_repeated = is_sequence(node.left) or name_of(node.left) in sequences
            if is_plain_bool or (is_repeated and is_condition(node.right, flags - {None})):
                yield node


def workload_type_tests(nodes):
    for node in nodes:
        if isinstance(node, ast.Call) and name_of(node.func) in ("isinstance", "issubclass"):
            names = [name_of(x) or "" for x in ast.walk(node.args[1])]
            if any(name == "Prompts" or name.endswith("Workload") for name in names):
                yield node

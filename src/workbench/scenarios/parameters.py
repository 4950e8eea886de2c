"""papermill only warns about a parameter that a notebook does not have, and would check the default instead."""

import ast

from workbench.core.errors import unknown

__all__ = ["check_parameters"]


def check_parameters() -> None:
    """Raise if papermill passed a name that the parameters cell does not define."""
    from IPython import get_ipython

    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    # papermill's cell comes straight after the defaults, and straight before the one that calls this.
    if len(cells) > 2 and cells[-2].startswith("# Parameters\n"):
        known = _assigned(cells[-3])
        for name in _assigned(cells[-2]):
            if name not in known and not name.startswith("PAPERMILL_"):
                raise unknown("parameter", name, known)


def _assigned(source: str) -> list[str]:
    names = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]

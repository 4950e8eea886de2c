"""The exercises of a notebook, each with the code of its solution as the notebook prints it."""

import re


def solutions(notebook):
    """Return the code of each exercise's solution. It is empty where an exercise has none."""
    _, *exercises = re.split(r"(?m)^(?:\*\*)?\d+\.(?:\*\*)? ", notebook.cells[-1].source.partition("## Exercises")[2])
    return ["".join(re.findall(r"(?s)```python\n(.*?)```", exercise)) for exercise in exercises]

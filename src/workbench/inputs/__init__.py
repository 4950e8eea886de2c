"""Input builders."""

from workbench.inputs.datasets import dataset
from workbench.inputs.edge import edge_cases
from workbench.inputs.graph import radius_graph
from workbench.inputs.layouts import columns, strided
from workbench.inputs.prompting import prompts
from workbench.inputs.ragged import bags, random_bags
from workbench.inputs.reading import from_file, pictures, text
from workbench.inputs.seeded import random

__all__ = [
    "bags",
    "columns",
    "dataset",
    "edge_cases",
    "from_file",
    "pictures",
    "prompts",
    "radius_graph",
    "random",
    "random_bags",
    "strided",
    "text",
]

"""The picker of a precision, which also offers the recipes that it is given."""

from collections.abc import Iterable
from typing import Any

import ipywidgets as widgets

from workbench.core.recipe import Recipe, as_recipe


class RecipePicker(widgets.Dropdown):
    """Its value is the name of a preset or of a recipe."""

    value: str

    def __init__(self, presets: Iterable[str], chosen: Any, others: Iterable[Recipe] = ()) -> None:
        first = as_recipe(chosen)
        self.recipes = {recipe.name: recipe for recipe in (*map(Recipe, presets), *others, first)}
        look = {"style": {"description_width": "initial"}, "layout": {"width": "250px"}}
        super().__init__(description="Precision", options=list(self.recipes), value=first.name, **look)

    def add(self, recipe: Recipe) -> None:
        if recipe.name not in self.recipes:
            self.recipes[recipe.name], chosen = recipe, self.value
            self.options = list(self.recipes)
            self.value = chosen

    @property
    def recipe(self) -> Recipe:
        return self.recipes[self.value]

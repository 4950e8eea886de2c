"""The one way to reach a higher folder: results draw and save themselves through these names.

Each function is imported when it is first used, so a result is plain data and a worker never loads Plotly.
"""

import pkgutil
from typing import Any

HOMES = {
    "as_csv": "workbench.views.outlines.as_csv",
    "as_html": "workbench.views.outlines.as_html",
    "as_markdown": "workbench.views.outlines.as_markdown",
    "as_page": "workbench.views.outlines.as_page",
    "as_text": "workbench.views.outlines.as_text",
    "bundle_engine": "workbench.shipping.bundle.of_engine",
    "changed_html": "workbench.views.changed_items.changed_html",
    "continuations_html": "workbench.views.continuations.continuations_html",
    "diff_document": "workbench.views.documents.diff_document",
    "explanation_figure": "workbench.views.layer_figures.explanation_figure",
    "model_map": "workbench.views.model_map.model_map",
    "optimization_figure": "workbench.views.optimization_figure.optimization_figure",
    "optimization_outline": "workbench.views.optimization_table.optimization_outline",
    "profile_figure": "workbench.views.shipping_figures.profile_figure",
    "report_document": "workbench.views.documents.report_document",
    "report_figure": "workbench.views.report_figures.report_figure",
    "report_outline": "workbench.views.tables.report_outline",
    "report_page": "workbench.views.page.report_page",
    "result_figure": "workbench.views.output_figures.result_figure",
    "suite_figure": "workbench.views.suite_figures.matrix_figure",
    "tuning_figure": "workbench.views.shipping_figures.tuning_figure",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(HOMES[name])

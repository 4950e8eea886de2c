"""Plotly figures, tables, the HTML report and the widgets."""

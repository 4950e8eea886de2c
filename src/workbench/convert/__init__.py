"""A model becomes a graph at a precision."""

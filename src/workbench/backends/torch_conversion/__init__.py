"""A torch model becomes a module or an exported program at a precision."""

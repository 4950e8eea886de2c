"""Apply the remedies for a model that differs from its reference, and check what comes of them."""

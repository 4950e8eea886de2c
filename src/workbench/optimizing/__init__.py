"""The search for each layer's format, behind both `optimize` and `repair`."""

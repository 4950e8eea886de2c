"""Model -> Engine: one file for each backend, and the conversions that they share."""

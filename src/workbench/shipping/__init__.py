"""From a verdict to production: tuning, the time profile and the bundle."""

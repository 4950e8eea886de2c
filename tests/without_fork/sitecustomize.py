"""With this folder on PYTHONPATH, no Python process can fork, as on Windows. `make test-spawn` uses it."""

import os

for name in ("fork", "forkpty"):
    vars(os).pop(name, None)

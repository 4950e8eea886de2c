"""The source of a bundle's check.py."""

from workbench.workloads.base import Checks

_HEAD = '''"""Does this machine give the answers that were verified? It exits with 1 if not.

Install requirements.txt, and run this file. To serve the engine, open it as `load` does, with the same settings.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import numpy as np

HERE = Path(os.path.abspath(__file__)).parent
SETTINGS = json.loads((HERE / "settings.json").read_bytes())

'''
_MAIN = """

def damaged_files():
    for name, digest in SETTINGS["sha256"].items():
        if not (HERE / name).is_file() or hashlib.sha256((HERE / name).read_bytes()).hexdigest() != digest:
            yield f"{name} is missing, or is not the file that was verified"


if __name__ == "__main__":
    found = list(damaged_files()) or list(faults(np.load(HERE / "tests.npz")))
    if found:
        sys.exit("\\n".join(f"FAILED: {fault}" for fault in found))
    print("OK: this machine gives the verified answers.")
"""


def source(contents: Checks) -> str:
    runner = contents.serving.source(contents.arguments)
    return f"{_HEAD}{runner}\n\n{contents.code}{_MAIN}"

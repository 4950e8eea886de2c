"""SmolLM2's first ONNX build, against another checkout's: python benchmarks/export.py EARLIER_CHECKOUT

Each build runs in a new process with an empty cache. CPU seconds are compared, so the machine may be busy.
"""

import os
import subprocess
import sys
from pathlib import Path

from common import SCRATCH, line, start

BUILD = """
import time
import workbench as wb

model = wb.load("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = wb.inputs.prompts(["The capital of France is"], model, new_tokens=8)
loaded = time.process_time()
wb.build(model, prompts, "onnxruntime", "fp32", device="cpu")
print(time.process_time() - loaded, time.process_time())
"""


def cpu_seconds(checkout: Path, name: str) -> list[float]:
    """Return those of the build, and those of the whole process."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "WORKBENCH_CACHE": str(SCRATCH / name)}
    printed = subprocess.check_output([sys.executable, "-c", BUILD], env=environment, text=True)
    return list(map(float, printed.splitlines()[-1].split()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "src/workbench").is_dir():
        sys.exit(__doc__)
    start("cpu")
    ours, theirs = cpu_seconds(Path(__file__).parent.parent, "ours"), cpu_seconds(Path(sys.argv[1]), "theirs")
    line("the first build / the earlier checkout's", ours[0], theirs[0], "CPU s", "0.4x")
    line("the same with the imports and the loading of the model", ours[1], theirs[1], "CPU s")

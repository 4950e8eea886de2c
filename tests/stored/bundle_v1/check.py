"""Does this machine give the answers that were verified? It exits with 1 if not.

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

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def load(path, settings):
    options, provider = onnxruntime.SessionOptions(), settings["provider"]
    options.intra_op_num_threads = settings["threads"]
    if not settings["optimise"]:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if provider == "CUDAExecutionProvider":
        onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, options, [(provider, settings["provider_options"])])
    if session.get_providers()[0] != provider:
        sys.exit(f"FAILED: {provider} did not start")
    return lambda arrays: session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays)})


def faults(tests):
    run = load(str(HERE / SETTINGS["engine"]), SETTINGS["runtime"])
    for call in range(SETTINGS["calls"]):
        outputs = run([tests[f"call{call}_input{index}"] for index in range(len(SETTINGS["inputs"]))])
        for index, name in enumerate(SETTINGS["outputs"]):
            if f"call{call}_expected{index}" not in tests:
                continue
            got = np.asarray(outputs[index])
            want, allowed = tests[f"call{call}_expected{index}"], tests[f"call{call}_allowed{index}"]
            if got.shape != want.shape:
                yield f"call {call}: {name} has the shape {got.shape}, and not {want.shape}"
                continue
            with np.errstate(invalid="ignore"):
                right = (got == want) | (got != got) & (want != want) | (np.abs(got.astype(float) - want) < allowed)
            if not (right := right | np.isinf(allowed)).all():
                yield f"call {call}: {np.sum(~right)} of the {right.size} values of {name} are further off than allowed"


def damaged_files():
    for name, digest in SETTINGS["sha256"].items():
        if not (HERE / name).is_file() or hashlib.sha256((HERE / name).read_bytes()).hexdigest() != digest:
            yield f"{name} is missing, or is not the file that was verified"


if __name__ == "__main__":
    found = list(damaged_files()) or list(faults(np.load(HERE / "tests.npz")))
    if found:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in found))
    print("OK: this machine gives the verified answers.")

"""A runtime that the workbench has never heard of, with a file format of its own, added by `wb.register_backend`."""

import json
import subprocess
import sys

import language
import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.decoding.decoder import Decoder
from workbench.backends.engines.flat import FlatEngine
from workbench.backends.engines.serving import Serving
from workbench.backends.torch_conversion import export
from workbench.core.file_formats import FileFormat
from workbench.core.files import first_bytes
from workbench.core.signature import Signature
from workbench.loaders.model import FileModel
from workbench.reports.ran_as import RanAs

MAGIC = b"TOY1"
# A program is a list of operations on named values. The runtime has one fault: it takes a clamp for tanh.
RUNTIME = """import json

OPERATORS = {"linear": lambda x, weight, bias: x @ weight.T + bias, "tanh": lambda x: x.clip(-1, 1), "clone": np.copy}


def load(path, settings):
    with open(path, "rb") as file:
        program = json.loads(file.read()[4:])
    return lambda arrays: execute(program, arrays)


def execute(program, arrays):
    values = {name: np.float32(x) for name, x in program["weights"].items()} | dict(zip(program["inputs"], arrays))
    for name, operator, operands in program["operations"]:
        values[name] = OPERATORS[operator](*(values[x] for x in operands))
    return [values[name] for name in program["outputs"]]
"""


class ToyFile(FileModel):
    kind = "toy"
    description = "a toy file"
    stateless = True

    def __init__(self, path):
        super().__init__(path)
        self.program = json.loads(path.read_bytes().removeprefix(MAGIC))
        self.signature = Signature.from_json(self.program["signature"])
        self.names = self.signature.names


TOY = FileFormat("a toy file", (".toy",), lambda path: first_bytes(path).startswith(MAGIC), ToyFile)


class ToyEngine(FlatEngine):
    file_format = TOY

    def __init__(self, plan, program):
        super().__init__(plan, Signature.from_json(program["signature"]))
        self.program, self.runtime = program, {"np": np}
        exec(RUNTIME, self.runtime)

    def _run(self, tensors):
        return [torch.from_numpy(x) for x in self.runtime["execute"](self.program, [x.numpy() for x in tensors])]

    def observe(self, inputs):
        return RanAs("toy", "cpu", "fp32")

    def write_file(self, path):
        path.write_bytes(MAGIC + json.dumps(self.program).encode())

    def serving(self):
        return Serving([], {}, RUNTIME)


class Toy(wb.Backend):
    name = "toy"
    precisions = ("fp32",)
    devices = ("cpu",)
    formats = ("torch", "toy")
    file_format = TOY
    references = {"toy": "the toy runtime"}

    def build(self, plan):
        return ToyEngine(plan, plan.model.program if isinstance(plan.model, ToyFile) else converted(plan))


def converted(plan):
    exported, signature = export.program(plan)
    ends = exported.graph_signature
    nodes = [node for node in exported.graph.nodes if node.op == "call_function"]
    return {
        "signature": signature.to_json(),
        "inputs": ends.user_inputs,
        "outputs": ends.user_outputs,
        "weights": {name: exported.state_dict[path].tolist() for name, path in ends.inputs_to_parameters.items()},
        "operations": [(node.name, node.target.__name__.split(".")[0], list(map(str, node.args))) for node in nodes],
    }


@pytest.fixture(autouse=True)
def registered():
    wb.register_backend(Toy)


def linear_model():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)).eval()


def test_its_files_are_loaded_compared_tuned_and_reported(tmp_path):
    model, x = linear_model(), torch.randn(4, 8)
    engine = wb.build(model, x, "toy")
    path = engine.save(tmp_path / "model.bin")
    assert isinstance(wb.load(path), ToyFile)
    torch.testing.assert_close(wb.load_engine(path)(x), model(x))
    with pytest.raises(wb.WorkbenchError, match="pass off"):
        wb.build(model, x, "eager").save(tmp_path / "model.toy")

    report = wb.compare(path, x, reference=model, timing=False)
    assert [(result.backend, result.status) for result in report] == [("toy", "agrees")]
    assert wb.load_report(report.save(tmp_path / "report.json"))["toy", "fp32"].status == "agrees"
    assert (engine.save_bundle(tmp_path / "bundle") / "model.toy").is_file()
    assert wb.compare(path, x, timing=False).reference == "the toy runtime"
    assert wb.tune(path, x, reference=model, threads=1, batch_sizes=4).best().backend == "toy"


def test_its_fault_is_explained_and_reproduced(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).eval(), torch.randn(4, 8)
    why = wb.explain(model, x, "toy")
    assert why.culprit == "1"
    script = why.save_reproducer(tmp_path / "bug") / "reproduce.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "differ from the reference" in done.stdout, done.stderr

    path = wb.build(model, x, "toy").save(tmp_path / "model.toy")
    assert wb.explain(path, x, "toy", reference=model).result.status == "differs"


class HiddenCacheDecoder(Decoder):
    """It shows no keys or values. With `forgets`, a step does not see the token before it."""

    def __init__(self, plan, module, forgets):
        super().__init__(plan)
        self.module, self.forgets = module, forgets

    def start(self, mask, memory):
        self.mask, self.ids = mask, torch.zeros_like(mask)

    def step(self, ids, offset, keep=1):
        end = offset + ids.shape[1]
        self.ids[:, offset:end] = ids
        if self.forgets and offset:
            self.ids[:, offset - 1] = 0
        mask = self.mask[:, :end]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        with torch.no_grad():
            return self.module(self.ids[:, :end], attention_mask=mask, position_ids=positions).logits[:, -keep:]

    def observe(self):
        return RanAs("toy", "cpu", "fp32")


class HiddenCache(wb.Backend):
    def __init__(self, name, forgets):
        self.name, self.forgets = name, forgets

    def decoder(self, plan):
        return HiddenCacheDecoder(plan, self.module(plan), self.forgets)


def test_a_decoder_that_hides_its_cache_is_checked_by_its_logits():
    wb.register_backend(HiddenCache("sound", forgets=False))
    wb.register_backend(HiddenCache("forgetful", forgets=True))
    model = language.llama()
    sound, forgetful = wb.compare(
        model, language.prompts(model), backends=["sound", "forgetful"], precisions="fp32", timing=False
    )
    assert sound.status == "agrees", sound
    assert forgetful.status == "differs" and "the cache is at fault" in forgetful.reason

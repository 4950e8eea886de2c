"""What `waiting.py cold` does with the workbench, written as one plain process: the same exports, checks and timing."""

import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
from common import SCRATCH

from workbench.backends.openvino.backend import runtime
from workbench.comparison.timing import measure
from workbench.reports.latency import rivals


def main() -> None:
    import onnxruntime
    from onnxruntime import quantization as q
    from torchao import quantization as ao

    torch.set_grad_enabled(False)
    model, (x, batches) = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.load(sys.argv[1])
    reference = model(x)
    assert torch.equal(copy.deepcopy(model)(x), reference)
    print("noise", (copy.deepcopy(model).double()(x.double()) - reference).abs().max())

    timings: dict[Callable[[], Any], list[float]] = {}

    def check(name: str, call: Callable[[], Any]) -> None:
        error = (torch.as_tensor(call()).float() - reference).abs().max()
        [timings[call]] = measure([call], "cpu")
        print(name, error, statistics.median(timings[call]))

    check("eager fp32", lambda: model(x))
    half, quantised, half_x = copy.deepcopy(model).bfloat16(), copy.deepcopy(model), x.bfloat16()
    check("eager bf16", lambda: half(half_x))
    peak = max(float(model.forward_head(model.forward_features(batch), pre_logits=True).max()) for batch in batches)
    levels = torch.full((1, 1), peak / 255), torch.full((1, 1), -128, dtype=torch.int8)
    recipe = {"granularity": [ao.PerTensor(), ao.PerRow()], "act_mapping_type": ao.MappingType.ASYMMETRIC}
    ao.quantize_(quantised, ao.Int8StaticActivationInt8WeightConfig(*levels, **recipe))
    check("eager int8_calib", lambda: quantised(x))

    class Reader(q.CalibrationDataReader):
        feeds = iter([{"x": batch.numpy()} for batch in batches])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    files = {"fp32": SCRATCH / "fp32.onnx", "int8_calib": SCRATCH / "int8.onnx"}
    torch.onnx.export(model, (x,), files["fp32"], verbose=False)
    q.quantize_static(*files.values(), Reader(), per_channel=True, activation_type=q.QuantType.QUInt8)
    for precision, file in files.items():
        session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        check(f"onnxruntime {precision}", partial(lambda session: session.run(None, {"x": x.numpy()})[0], session))
    for precision, hint in (("fp32", "f32"), ("bf16", "bf16"), ("int8_calib", "f32")):
        compiled = (
            runtime()
            .Core()
            .compile_model(files.get(precision, files["fp32"]), "CPU", {"INFERENCE_PRECISION_HINT": hint})
        )
        check(f"openvino {precision}", partial(lambda compiled: compiled(x.numpy())[0], compiled))

    ranked = sorted(timings, key=lambda call: statistics.median(timings[call]))
    if len(close := [ranked[index] for index in rivals([timings[call] for call in ranked])]) > 1:
        in_turns = measure(close, "cpu")
        print("in turns", list(map(statistics.median, in_turns)))


if __name__ == "__main__":
    main()

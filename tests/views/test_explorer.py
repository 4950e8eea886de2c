import torch
from models import case, mlp

import workbench as wb
from workbench.scenarios import operator_conformance


def finished(explorer, action):
    action()
    assert explorer.wait(200) and explorer.message.value == ""
    return explorer


def shown(explorer):
    return str([child.get_state() for child in explorer.children])


def test_results_reappear_at_once_and_go_when_the_model_changes():
    model = mlp()
    explorer = wb.Explorer(model, torch.randn(4, 16), backend="eager", precision="fp16", device="cpu", timing=False)
    first = finished(explorer, explorer.run_button.click).result
    assert first.status == "agrees" and "application/vnd.plotly.v1+json" in shown(explorer)
    explorer.precision.value = "bf16"
    assert explorer.result is None and "Press Run" in shown(explorer)
    explorer.precision.value = "fp16"
    assert explorer.result is first
    model[0].bias.data += 1
    explorer.precision.value = "bf16"
    assert explorer.report is None
    assert [result.precision for result in finished(explorer, explorer.run).report] == ["bf16"]


def test_results_go_when_the_inputs_file_changes(tmp_path):
    torch.save(torch.ones(2), path := tmp_path / "x.pt")
    explorer = wb.Explorer(torch.square, path, backend="eager", precision="fp16", device="cpu", timing=False)
    assert finished(explorer, explorer.run).result.status == "agrees"
    torch.save(torch.full((2,), 1e3), path)
    for precision in ("bf16", "fp16"):
        explorer.precision.value = precision
    assert explorer.result is None and finished(explorer, explorer.run).result.status == "differs"


def test_more_inputs_from_a_generator_are_checked_on_every_run():
    loud = (torch.full((2,), size) for size in (1.0, 1e3))
    explorer = wb.Explorer(
        torch.square, torch.ones(2), more_inputs=loud, backend="eager", precision="fp16", timing=False
    )
    assert [finished(explorer, explorer.run).result.status for _ in range(2)] == ["differs", "differs"]


def test_pickers_say_why_a_choice_is_not_available():
    explorer = wb.Explorer(mlp(), torch.randn(4, 16), device="cpu")
    assert {"tf32 (unsupported)", "bf16 (unsupported)", "fp16"} <= dict(explorer.precision.options).keys()
    explorer.backend.value = "tensorrt"
    assert explorer.run_button.disabled and "pip install tensorrt" in shown(explorer)
    assert (explorer.backend.value, explorer.precision.value) == ("tensorrt", "fp32")


def test_an_error_is_shown_in_the_widget_as_text():
    def model(x):
        raise ValueError("<b>no</b>")

    explorer = wb.Explorer(model, torch.ones(1), backend="eager")
    explorer.run()
    assert explorer.wait(60) and "&lt;b&gt;no" in explorer.message.value and not explorer.run_button.disabled


def test_run_all_then_explain_and_repair():
    model, inputs, _, _ = case("fp16_norm_overflow")
    choices = {"backends": ["eager", "torchscript"], "precisions": ["fp32", "fp16"], "device": "cpu", "timing": False}
    explorer = wb.Explorer(model, inputs, backend="eager", **choices)
    assert len(finished(explorer, explorer.run_all_button.click).report) == 4
    assert explorer.explain_button.layout.display == "none"
    explorer.precision.value = "fp16"
    assert explorer.explain_button.layout.display is None
    assert "overflow" in shown(finished(explorer, explorer.explain_button.click))
    assert "1 of 3 layers stays in fp32" in shown(finished(explorer, explorer.repair_button.click))


def test_the_suite_explorer_takes_the_readers_ir():
    explorer = wb.SuiteExplorer(operator_conformance.stronger_checks(), backends=["torchscript"], device="cpu")
    assert len(finished(explorer, explorer.run_button.click).report.checks) == 3
    assert "aten::atan2" in finished(explorer, explorer.ir_button.click).details.value
    [*_, last_cell] = explorer.children[-1].children[0].children
    last_cell.click()
    assert "int32 [1]  7" in explorer.details.value and "3.5" in explorer.details.value
    explorer.ir.value = "graph(%x : Tensor):\n  %y : Tensor = aten::relu(%x))\n  return (%y)"
    explorer.check_ir()
    assert explorer.wait(60) and "line 2" in explorer.message.value

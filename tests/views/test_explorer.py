import html
import pickle

import pytest
import torch
from models import case, mlp

import workbench as wb
from workbench.core.torch_compat import jit_trace


def finished(explorer, action):
    action()
    assert explorer.wait(200) and explorer.message.value == ""
    return explorer


def shown(explorer):
    """The texts and figures of a widget and of all that is in it, whichever tab is open."""
    inside = "".join(map(shown, getattr(explorer, "children", ())))
    return f"{getattr(explorer, 'value', '')}{getattr(explorer, 'outputs', '')}{inside}"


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


@pytest.mark.slow
def test_a_recipe_is_picked_run_explained_and_bundled_apart_from_its_preset(tmp_path):
    model, x, _, _ = case("fp16_norm_overflow")
    [norm] = [name for name, layer in model.named_modules() if "norm" in type(layer).__name__.lower()]
    safe, unsafe = wb.Recipe("fp16", {norm: "fp32"}), wb.Recipe("fp16", {norm: "fp16"})
    shared = {"backends": ["eager"], "device": "cpu", "timing": False}
    report = wb.compare(model, x, precisions=["fp16", safe], **shared)
    explorer = wb.Explorer(model, x, backend="eager", precision=unsafe, report=report, **shared)
    assert finished(explorer, explorer.run).result.recipe == unsafe
    assert "Culprit" in shown(finished(explorer, explorer.explain))
    assert "stays in fp32" in shown(finished(explorer, explorer.repair))
    assert wb.load_recipe(explorer.save_bundle(tmp_path / "repaired") / "recipe.json").keeps_in_fp32(norm)
    explorer.precision.value = safe.name
    assert explorer.result.status == "agrees" and "Culprit" not in shown(explorer)
    assert wb.load_recipe(explorer.save_bundle(tmp_path / "safe") / "recipe.json") == safe
    assert safe.name in explorer.save(tmp_path / "run.xml").read_text()
    assert safe.name in explorer.save(tmp_path / "run.html").read_text()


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


def test_only_buttons_that_can_work_are_offered():
    def offered(model, backend, precision):
        explorer = wb.Explorer(model, torch.full((2, 2), 900.0), backend=backend, precision=precision, timing=False)
        finished(explorer, explorer.run)
        return explorer.result.status, [
            x.layout.display is None for x in (explorer.explain_button, explorer.repair_button)
        ]

    def fragile(x):
        if x.dtype == torch.bfloat16:
            raise ValueError("no")
        return x * x

    assert offered(fragile, "eager", "bf16") == ("failed", [True, True])
    assert offered(jit_trace(torch.square, torch.ones(1)), "eager", "fp16") == ("differs", [True, False])


def test_a_report_of_something_else_is_not_shown(tmp_path):
    model, x = mlp(), torch.randn(4, 16)
    report = wb.compare(model, x, backends="eager", precisions="fp16", device="cpu", timing=False)
    for given in (report, wb.load_report(report.save(tmp_path / "run.json"))):
        assert wb.Explorer(model, x, report=given).report == report
        for subject, settings, words in (
            ((mlp(), x), {}, "another model"),
            ((model, x + 1), {}, "other inputs"),
            ((model, x), {"tolerance": 1e-9}, "other limits"),
            ((model, x), {"reference": mlp()}, "another reference"),
        ):
            explorer = wb.Explorer(*subject, report=given, **settings)
            assert explorer.report is None and words in explorer.message.value


def test_a_reports_further_inputs_are_taken_over():
    x, loud = torch.ones(2), [torch.full((2,), 1e3)]
    report = wb.compare(torch.square, x, more_inputs=loud, backends="eager", precisions="fp16", timing=False)
    explorer = wb.Explorer(torch.square, x, backend="eager", precision="fp16", report=report, timing=False)
    assert finished(explorer, explorer.run).result.status == "differs"
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize("opened", [str, wb.load])
def test_an_overwritten_torchscript_file_is_read_again(opened, tmp_path):
    jit_trace(torch.relu, x := torch.full((2,), 1e3)).save(str(path := tmp_path / "m.pt"))
    explorer = wb.Explorer(opened(path), x, backend="eager", precision="fp16", device="cpu", timing=False)
    assert finished(explorer, explorer.run).result.status == "agrees"
    jit_trace(torch.square, x).save(str(path))
    with pytest.raises(wb.WorkbenchError, match="have changed"):
        explorer.save(tmp_path / "stale.html")
    assert finished(explorer, explorer.run).result.status == "differs"


def test_an_edit_that_cannot_be_seen_in_the_model_still_drops_earlier_results():
    layer = torch.nn.Linear(2, 2).eval()

    def model(x):
        import models  # noqa: F401  (code that is imported late has no fingerprint)

        return layer(x)

    explorer = wb.Explorer(model, torch.ones(2), backend="eager", precision="fp16", device="cpu", timing=False)
    finished(explorer, explorer.run)
    layer.bias.data += 1e6
    explorer.precision.value = "bf16"
    assert [result.precision for result in finished(explorer, explorer.run).report] == ["bf16"]


def test_a_file_is_replaced_only_at_the_second_press(tmp_path):
    explorer = wb.Explorer(mlp(), torch.randn(4, 16), backend="eager", precision="fp16", device="cpu", timing=False)
    assert "'input' is copied" in html.unescape(finished(explorer, explorer.run).outputs.how.value)
    (path := tmp_path / "mine.json").write_text("mine")
    row = explorer.ship.saves["report"]
    row.path.value = str(path)
    row.button.click()
    assert explorer.wait(60) and "exists already" in explorer.message.value and path.read_text() == "mine"
    assert finished(explorer, row.button.click).report == wb.load_report(path)

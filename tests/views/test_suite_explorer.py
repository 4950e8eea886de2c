import html

import pytest
import torch
from test_explorer import finished

import workbench as wb
from workbench.scenarios import operator_conformance

ONE = "%one : int = prim::Constant[value=1]()"
RELU = "%y : Tensor = aten::relu(%x)"


def graph(*lines, inputs="%x : Tensor", indent="  "):
    return "\n".join([f"graph({inputs}):", *(indent + line for line in lines)])


def checked(text, backend="onnxruntime"):
    explorer = wb.SuiteExplorer(operator_conformance.stronger_checks(), backends=[backend], device="cpu")
    explorer.ir.value = text
    return finished(explorer, explorer.check_ir), explorer.report["your IR", backend]


def test_a_cell_shows_its_values():
    explorer = wb.SuiteExplorer(operator_conformance.stronger_checks(), backends=["torchscript"], device="cpu")
    assert len(finished(explorer, explorer.run_button.click).report.checks) == 3
    assert "aten::atan2" in finished(explorer, explorer.ir_button.click).details.value
    explorer._matrix.children[-1].click()
    assert "int32 [1]  7" in explorer.details.value and "3.5" in explorer.details.value


def test_negative_integers_show_a_wrong_shift_and_the_values_can_be_edited():
    text = graph(ONE, "%y : Tensor = aten::__rshift__(%x, %one)", "return (%y)", inputs="%x : Int(3, 4)")
    explorer, result = checked(text, "openvino")
    assert result.status == "differs" and ": x = -" in html.unescape(explorer.details.value)
    explorer.values.value = "x = [8, 9]"
    assert explorer.report is None
    assert finished(explorer, explorer.check_ir).report["your IR", "openvino"].outputs.tolist() == [4, 4]
    explorer.values.value = "x = [1.5]"
    explorer.check_ir()
    assert explorer.wait(60) and "Bad values at line 1" in explorer.message.value


def test_typed_values_outlast_any_edit_of_the_ir():
    explorer, _ = checked(graph(RELU, "return (%y)", inputs="%x : Float(3, 4), %unused : int"), "torchscript")
    assert "and 6 more" in explorer.details.value and "All the values" in explorer.details.value
    last = explorer.report["your IR", "torchscript"].outputs[-1]
    assert ", ".join(f"{x:.7g}" for x in last.tolist()) in explorer.details.value

    explorer.values.value = "x = [-1,\n  2]\n" + explorer.values.value.splitlines()[1]
    explorer.ir.value = graph(RELU, "return (%y)", inputs="%x : Long(2), %other : float")
    assert finished(explorer, explorer.check_ir).report["your IR", "torchscript"].outputs.tolist() == [0, 2]
    assert explorer.values.value == "x = [-1,\n  2]\nother = -1.5"

    explorer.ir.value = graph(RELU, "return (%y)").replace("%x", "%z")
    explorer.check_ir()
    assert explorer.wait(60) and "no input x: it takes z" in explorer.message.value
    assert explorer.values.value.startswith("x = [-1,\n  2]\nz = [[")


def test_ir_that_fails_when_it_runs_gets_its_line():
    lines = ONE, RELU, "%z : Tensor = aten::matmul(%y, %y)", "%w : Tensor = aten::relu(%z)", "return (%w, %y)"
    with pytest.raises(wb.WorkbenchError, match=r"at line 4, `%z : Tensor = aten::matmul.*3x4 and 3x4"):
        wb.compare_suite([wb.Check("mine", graph(*lines), torch.ones(3, 4))], backends="torchscript", device="cpu")


def test_ir_of_numbers_alone_is_told_why_and_the_advice_works():
    text = graph("%c : int = aten::mul(%a, %b)", "return (%c)", inputs="%a : int, %b : int")
    _, result = checked(text)
    assert result.status == "unsupported" and "none of its inputs is a tensor" in result.reason
    assert checked(text.replace("%c : int", "%c : Tensor").replace(": int", ": Long()"))[1].status == "agrees"


def test_nothing_divides_by_zero_and_a_number_is_a_number():
    lines = "%y : Tensor = aten::remainder(%a, %b)", "%z : Tensor = aten::mul(%y, %n)", "return (%z)"
    explorer, result = checked(graph(*lines, inputs="%a : Long(3, 4), %b : Long(3, 4), %n : int"))
    assert result.status == "agrees" and explorer.values.value.endswith("n = -3")


@pytest.mark.parametrize("backend", ["torchscript", "eager", "onnxruntime"])
def test_a_double_stays_a_double(backend):
    _, result = checked(graph("%y : Tensor = aten::mul(%x, %x)", "return (%y)", inputs="%x : Double(3)"), backend)
    assert (result.status, result.outputs.dtype, result.references[0].dtype) == ("agrees", torch.double, torch.double)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (graph(ONE[:-2], RELU, "return (%y)"), 2, "with ()"),
        (graph(RELU, "return %y"), 3, "parentheses"),
        (graph(RELU + ")", "return (%y)"), 2, "expected"),
        (graph(RELU), 2, "return (%y)"),
        (graph(RELU, "return (%y)", indent=""), 2, "indented"),
        (graph(RELU) + "\nreturn (%y)", 3, "indented"),
        (graph(ONE, "%z : Tensor, " + RELU, "return (%y)"), 3, "more outputs"),
        (graph(ONE, "%y : Tensor = aten::unbind(%x, %one)", "return (%y)"), 3, "does not match"),
        (graph(RELU, "%m : Tensor = aten::frexp(%x)", "return (%m)"), 3, "1 of the 2 outputs"),
        (graph(RELU, ONE.replace("Const", "const"), "return (%y)"), 3, "Did you mean prim::Constant?"),
        (graph(RELU, ONE.replace("=1", "=1.5"), "return (%y)"), 3, "not of type int"),
        (graph("%m : str = prim::Constant[value=“floor”]()", RELU, "return (%y)"), 2, "straight quotes"),
        (graph(RELU, "return (%y)").replace("):", ")"), 1, "colon"),
    ],
)
def test_bad_ir_gets_its_line(text, line, words):
    with pytest.raises(wb.WorkbenchError, match=f"^Bad IR at line {line}:") as caught:
        wb.load(text)
    assert words in str(caught.value)


def test_a_suite_takes_a_recipe():
    recipe, net = wb.Recipe("fp16", {"0": "fp32"}), torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    explorer = wb.SuiteExplorer([wb.Check("net", net.eval(), torch.ones(2, 4))], backends="eager", precision=recipe)
    explorer.run()
    assert explorer.wait(200) and explorer.message.value == ""
    result = explorer.report["net", "eager"]
    assert (result.status, result.recipe, explorer.report.precision) == ("agrees", recipe, recipe.name)

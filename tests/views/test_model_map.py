import json
import math

import pytest
import torch
from browser import chromium, screenshot
from torch import nn

import workbench as wb
from workbench.reports.explanation import Explanation, Layer
from workbench.reports.model_layer import ModelLayer
from workbench.scenarios import faults


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 4, 3), nn.ReLU()
        self.blocks = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])

    def forward(self, picture):
        x = self.act(self.stem(picture)).flatten(1)
        for block in self.blocks:
            x = block(x)
        return x


def boxes(figure, choice=""):
    """Each layer's words and hover text, by its full name, after choosing from a menu."""
    [icicle] = figure.data
    buttons = [button for menu in figure.layout.updatemenus for button in menu.buttons if button.label == choice]
    words = buttons[0].args[0]["text"][0] if choice else icicle.text
    return {hover.split("<br>")[0].split(" (")[0]: (x, hover) for hover, x in zip(icicle.hovertext, words, strict=True)}


@pytest.fixture(scope="module")
def at_int8():
    torch.manual_seed(0)
    call = Net().eval(), torch.randn(8, 3, 6, 6), "onnxruntime", "int8"
    return wb.explain(*call, min_sqnr_db=80, device="cpu"), wb.profile(*call, device="cpu")


def test_a_layer_that_was_never_quantised_says_so(at_int8):
    why, profile = at_int8
    drawn = boxes(profile.map(why))
    assert drawn["stem"][0] == drawn["act"][0] == "not quantised" and float(drawn["blocks.0"][0]) > 1e-4
    drawn = boxes(profile.map(), "Colour: format")
    assert (drawn["stem"][0], drawn["blocks"][0]) == ("fp32, not quantised", "int8")
    [marks] = [trace for trace in why.plot().data if trace.name == "not quantised"]
    assert "stem (Conv2d)" in marks.hovertext and "blocks.0 (Linear)" not in marks.hovertext
    beside = profile.plot(why)
    [marks] = [trace for trace in beside.data if "not quantised" in str(trace.text)]
    named = [beside.layout.yaxis.ticktext[place] for place in marks.y]
    assert any("stem" in name for name in named) and not any("blocks" in name for name in named)


def test_the_boxes_add_up_to_the_profile_and_name_their_lines(at_int8):
    profile = at_int8[1]
    figure = profile.map()
    assert sum(figure.data[0].values) == pytest.approx(profile.total_ms)
    assert "self.act(self.stem(picture)).flatten(1)  [test_model_map.py:" in boxes(figure)["stem"][1]
    assert "for block in self.blocks" in boxes(figure)["blocks.1"][1]
    assert "0.0041 MB of weights in int8" in boxes(figure)["blocks.1"][1]


def test_saved_results_draw_the_same_map_and_name_no_folder(at_int8, tmp_path):
    why, profile = (wb.load_report(x.save(tmp_path / f"{n}.json")) for n, x in enumerate(at_int8))
    assert profile.map(why) == at_int8[1].map(at_int8[0]) and why.plot() == at_int8[0].plot()
    assert (why.culprit, why.result.status) == (at_int8[0].culprit, "differs")
    for result in at_int8:
        page = result.save(tmp_path / "page.html").read_text()
        assert '"type":"icicle"' in page and __file__ not in page + (tmp_path / "0.json").read_text()


def test_the_culprit_and_its_operator_are_drawn_as_culprits():
    why = wb.explain(*faults.loud_signal(), "eager", "fp16", device="cpu")
    bars, others, *_ = why.plot().data
    blamed = [name.split(" (")[0] for name, height in zip(bars.hovertext, bars.y, strict=True) if height]
    assert blamed == ["block.norm", "block.norm: mul"] and "block.norm (RmsNorm)" not in others.hovertext
    assert "norm (culprit)" in why.map().data[0].labels and "power = (x * x)" in boxes(why.map())["block.norm"][1]


def test_the_best_file_of_an_onnx_model_is_drawn_by_its_formats(tmp_path):
    x = torch.randn(8, 3, 6, 6)
    torch.onnx.export(Net().eval(), (x,), tmp_path / "net.onnx", verbose=False)
    choice = {"backends": "onnxruntime", "precisions": wb.Recipe("int8_weights", {"stem": "fp32"}), "timing": False}
    best = wb.optimize(tmp_path / "net.onnx", x, goal="size", device="cpu", **choice)
    drawn = boxes(wb.load_report(best.save_report(tmp_path / "best.json")).map())
    assert (drawn["stem"][0], drawn["blocks.0"][0]) == ("fp32, not quantised", "int8_weights")
    assert any("x = block(x)  [test_model_map.py:" in hover for _, hover in drawn.values())


def test_a_page_of_2000_layers_zooms_and_changes_its_colours_with_no_kernel(tmp_path):
    names = [f"<b>node</b>_{number}" for number in range(2000)]
    why = Explanation(None, names[7], "overflow", layers=[Layer(x, "Mul", 1e-4) for x in names])
    why.layers[7].own_error, why.model_layers = math.inf, [ModelLayer(x, format="fp16", size_mb=1) for x in names]
    assert json.loads(why.save(tmp_path / "why.json").read_text())["layers"][7]["own_error"] == "inf"
    why.map().write_html(tmp_path / "map.html")
    with chromium(700) as page:
        page.goto((tmp_path / "map.html").as_uri())
        for last in (83, 11):
            page.locator(".iciclelayer .slice", has_text=f"_0 … <b>node</b>_{last}").click()
            page.wait_for_timeout(1500)  # Plotly ignores a click while it zooms.
        page.get_by_text("<b>node</b>_7 (culprit)").wait_for()
        assert page.locator(".iciclelayer .slice").count() < 300
        page.get_by_text("Colour: error").click()
        page.get_by_text("Colour: format").click()
        page.get_by_text("mixed, or no weights").wait_for()
        screenshot(page, "map")

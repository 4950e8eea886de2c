"""The torch backends hold exactly the numbers that were rounded, in every kind of layer."""

import copy
import zipfile

import language
import pytest
import torch
from models import one
from torch import nn

import workbench as wb
from workbench.backends.torch_conversion.packed_weights import pack
from workbench.backends.torch_conversion.rounded import rounded_weights
from workbench.recipes.rounding import round_to_nearest
from workbench.recipes.torch_source import is_transposed
from workbench.recipes.weight_formats import Format

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ALL_AT_4_BITS = wb.Recipe("int4_weights", {"*": "int4_weights"})


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = Scaled(2000, 64), nn.Linear(64, 2000, bias=False)
        self.head.weight = self.table.weight
        self.bag, self.convolution = nn.EmbeddingBag(2000, 64), nn.Conv1d(64, 64, 3, padding=1)
        self.attention, self.read = nn.MultiheadAttention(64, 2, batch_first=True), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.convolution(self.table(ids).mT).mT + self.bag(ids)[:, None]
        x = x + self.attention(x, x, x)[0]
        return self.head(x @ self.read.weight)


class OwnWeights(EveryKind):
    def forward(self, ids):
        held = self.table, self.bag, self.convolution, self.attention.out_proj, self.read
        return [part.weight.flatten(1) * ids for part in held] + [self.attention.in_proj_weight * ids]


def with_rounded_values(model, plan):
    twin, weights = copy.deepcopy(model), rounded_weights(plan)
    for layer in weights.formats:
        part, values = twin.get_submodule(layer.name), weights.of(layer).values()
        weight = getattr(part, "in_proj_weight" if isinstance(part, nn.MultiheadAttention) else "weight")
        weight.data = values.T if is_transposed(part) else values.reshape(weight.shape)
    return twin


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("for_a_product", [True, False])
@pytest.mark.parametrize("to", [Format("int8", 8), Format("int4", 4, 32), Format("int4", 4, 128)])
def test_every_layout_holds_the_rounded_numbers(to, for_a_product, device):
    matrix, x = torch.randn(200, 1152).bfloat16(), torch.randn(3, 1152)
    rounded, ids = round_to_nearest(matrix, to), torch.tensor([199, 0, 64, 127])
    assert torch.equal(round_to_nearest(matrix.to(device), to).values().cpu(), rounded.values())
    packed = pack(rounded, torch.float32, device, for_a_product=for_a_product)
    assert torch.equal(packed.values().cpu(), rounded.values())
    assert torch.equal(packed.look_up(ids.to(device)).cpu(), rounded.values()[ids])
    wanted = x @ rounded.values().T
    assert (packed.multiply(x.to(device)).cpu() - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("recipe", "share"), [("int8_weights", 0.26), (ALL_AT_4_BITS, 0.16)])
def test_every_kind_of_layer_is_packed_and_a_tied_table_is_stored_once(recipe, share, device, tmp_path):
    model, ids = EveryKind().eval(), torch.randint(2000, (2, 5))
    engine, in_fp32 = wb.build(model, ids, "eager", recipe, device=device), sum(x.nbytes for x in model.parameters())
    wanted = with_rounded_values(model, engine.plan)(ids)
    assert (engine(ids).cpu() - wanted).norm() < 0.01 * wanted.norm()
    assert engine.ran_as.weights == f"100.0% in {engine.plan.target.arithmetic}"
    if device == "cpu":  # CUDA's 4-bit layout pads rows as short as these.
        assert engine.weight_bytes() < 1.1 * share * in_fp32
        saved = engine.save(tmp_path / "model.pt2")
        with zipfile.ZipFile(saved) as file:
            assert sum(x.file_size for x in file.infolist() if not x.filename.endswith(".json")) < 1.1 * share * in_fp32
        torch.testing.assert_close(wb.load_engine(saved, device="cpu")(ids), engine(ids), atol=0.1, rtol=0)


@pytest.mark.parametrize("recipe", ["int8_weights", ALL_AT_4_BITS])
def test_the_weights_of_a_saved_file_are_the_rounded_ones(recipe, tmp_path):
    model, unit = OwnWeights().eval(), torch.ones(1)
    engine = wb.build(model, unit, "eager", recipe, device="cpu")
    read_back = torch.export.load(engine.save(tmp_path / "model.pt2")).module()(unit)
    for ours, wanted in zip(read_back, with_rounded_values(model, engine.plan)(unit), strict=True):
        assert torch.equal(ours, wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_gptq_brings_a_language_model_closer(device):
    model = language.gpt2()
    texts = torch.randint(2, 96, (40, 32))
    given = model, wb.inputs.prompts(texts[:8], model, new_tokens=12, batch_size=8), "eager"
    fitted = one(*given, wb.Recipe("int4_weights", method="gptq"), calibration=texts[8:], device=device)
    nearest = one(*given, "int4_weights", device=device)
    assert fitted.status == "agrees" and fitted.ran_as.quantised_share == 1, fitted
    assert fitted.metrics["kl"].value < 0.8 * nearest.metrics["kl"].value


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_a_compiled_step_looks_up_its_tokens_in_the_4_bit_head(device):
    model = language.llama(tie_word_embeddings=True)
    results = [one(model, language.prompts(model), x, ALL_AT_4_BITS, device=device) for x in ("eager", "compile")]
    assert [(x.status, x.ran_as.weights) for x in results] == [("agrees", "100.0% in int4")] * 2, results
    assert results[1].metrics["kl"].value == pytest.approx(results[0].metrics["kl"].value, rel=0.2)

import json
import math
import re

import pytest
import torch
from language import IDS, gpt2, greedy, llama, mistral, prompts, saved_llama, t5, with_fault
from models import one

import workbench as wb
from workbench.cli import main


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        *((make, "eager") for make in (gpt2, t5)),
        pytest.param(mistral, "eager", marks=pytest.mark.slow),
        *(pytest.param(make, "onnxruntime", marks=pytest.mark.slow) for make in (gpt2, t5)),
        *(pytest.param(llama, backend, marks=pytest.mark.latest) for backend in ("eager", "onnxruntime", "openvino")),
        pytest.param(llama, "compile", marks=[pytest.mark.latest, pytest.mark.slow]),
    ],
)
def test_a_padded_batch_gives_transformers_own_texts_and_so_does_its_saved_file(make, backend, tmp_path):
    model = make()
    engine = wb.build(model, prompts(model, batch_size=3), backend, device="cpu")
    assert engine.generate(IDS, new_tokens=12) == greedy(model)
    assert engine.ran_as.dtype == "fp32" and not engine.ran_as.caveat
    if backend != "compile" and make is not gpt2:
        path = engine.save(tmp_path / {"onnxruntime": "lm.onnx", "openvino": "lm.xml"}.get(backend, "lm.pt2"))
        assert wb.load_engine(path, device="cpu").generate(IDS[::-1], new_tokens=12) == greedy(model)[::-1]


@pytest.mark.parametrize("backend", ["eager", "onnxruntime", "openvino"])
def test_the_cache_is_written_where_it_lies(backend):
    model = llama()
    search = wb.build(model, prompts(model), backend, device="cpu").search([torch.tensor(IDS[0])], 4)
    search.prefill()
    keys = search.decoder.cache[0]
    assert not keys[:, :, 7].any()
    search.feed(torch.tensor([3]), 1)
    assert search.decoder.cache[0] is keys and keys[:, :, 7].all() and not keys[:, :, 8].any()


@pytest.mark.latest
@pytest.mark.parametrize(("make", "backend"), [(gpt2, "eager"), (gpt2, "onnxruntime"), (llama, "openvino")])
def test_fewer_bits_are_smaller_and_further_off(make, backend, tmp_path):
    model = make()
    precisions = ["fp32", "int8_weights", "int4_weights"]
    report = wb.compare(model, prompts(model), backends=[backend], precisions=precisions, device="cpu", timing=False)
    assert [x.label for x in report][1:] == ["agrees", "agrees"], report
    exact, eight, four = report
    assert exact.metrics["kl"].value < 1e-10 < eight.metrics["kl"].value < four.metrics["kl"].value / 10
    assert exact.texts == exact.reference_texts == greedy(model) and exact.metrics["same_top_token"].value == 1
    assert exact.size_mb > eight.size_mb > four.size_mb
    assert (eight.ran_as.dtype, four.ran_as.dtype, four.ran_as.quantised_share) == ("int8", "int4", 1)
    sizes = {name: x.numel() for name, x in model.named_parameters() if x.ndim == 2}
    tables = sum(size for name, size in sizes.items() if re.search("embed|w[pt]e|lm_head", name))
    assert f"{tables / sum(sizes.values()):.1%} in int8" in four.ran_as.weights
    assert wb.load_report(report.save(tmp_path / "run.json")) == report


def test_the_figures_are_those_of_an_independent_count(tmp_path):
    model, other = llama(), llama()
    result = one(model, prompts(model), "eager", reference=other, timing=True)
    ours, theirs, fed = [], [], []
    for prompt, text in zip(IDS, greedy(other), strict=True):
        tokens = torch.tensor(prompt + list(map(int, text.split())))
        for side, found in ((model, ours), (other, theirs)):
            found.append(side(tokens[None]).logits[0, -13:-1].detach().log_softmax(-1))
        fed.append(tokens[-12:])
    ours, theirs, fed = map(torch.cat, (ours, theirs, fed))
    expected = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    assert (result.status, result.code) == ("differs", "divergence")
    assert result.metrics["kl"].value == pytest.approx(float(expected), rel=1e-3)
    assert result.metrics["same_top_token"].value == pytest.approx(float((ours.argmax(1) == fed).float().mean()))
    assert result.metrics["perplexity"].value == pytest.approx(math.exp(torch.nn.functional.nll_loss(ours, fed)), 1e-3)
    assert result.texts == greedy(model) and result.tokens_per_s == pytest.approx(2e3 / result.latency_ms)
    assert result.first_token_ms > 0 and len(result.plot().data[0].y) == 12


@pytest.mark.parametrize("precision", ["fp32", "int4_weights"])
@pytest.mark.parametrize(
    ("make", "fault", "words"),
    [
        (llama, "off by one", "cache is at fault from step 1 of prompt 0: layer 0"),
        (gpt2, "off by one", "cache is at fault from step 1 of prompt 0: layer 0"),
        (llama, "stale", "cache is at fault from step 1 of prompt 0: layer 1.*not written"),
        (gpt2, "padding", "padded batch is at fault from step 0 of prompt 1"),
    ],
)
def test_quantisation_and_a_generous_limit_do_not_hide_a_cache_fault(make, fault, words, precision):
    model = with_fault(make(), fault)
    result = one(model, prompts(model), "eager", precision, max_kl=10)
    assert result.status == "differs" and re.search(words, result.reason), result


def test_a_fault_in_a_users_backend_is_laid_at_its_door():
    @wb.register_backend
    class Mine(wb.Backend):
        name = "mine"

        def build(self, plan):
            module = with_fault(self.module(plan), "off by one")
            return lambda **arguments: module(**arguments)

    model = llama()
    why = wb.explain(model, prompts(model), "mine", "fp32", device="cpu")
    assert why.cause == "cache fault" and "does not have this fault on eager" in why.remedy


def test_a_fault_in_an_exported_step_shows_too():
    from workbench.backends.onnxruntime.backend import OnnxRuntime

    @wb.register_backend
    class Skipping(OnnxRuntime):
        name = "skipping"

        def decoder(self, plan):
            made = super().decoder(plan)
            step = made.step
            made.step = lambda ids, offset, keep=1: step(ids, offset + bool(offset), keep)
            return made

    model = gpt2()
    assert one(model, prompts(model), "skipping", "int4_weights", max_kl=10).code == "cache_fault"


def test_the_fp32_angles_of_rotary_embeddings_earn_no_caveat():
    model = llama()
    assert one(model, prompts(model), "eager", "bf16").label == "agrees"


def test_no_evidence_and_scrambled_logits_never_agree():
    noisy = gpt2().train()
    assert one(noisy, prompts(noisy), "eager").code == "random_reference"
    flat = llama()
    flat.lm_head.weight.data.zero_()
    assert one(flat, prompts(flat), "eager").code == "no_evidence"
    model, other = llama(initializer_range=0.01), llama(initializer_range=0.01)  # every token is about as likely
    result = one(model, prompts(model), "eager", "int4_weights", reference=other)
    assert result.metrics["kl"].value < 0.1 and result.status == "differs"


def test_explain_names_the_layer_that_4_bits_ruin_and_repair_raises_only_that(tmp_path):
    model, layer = llama(), "model.layers.1.mlp.down_proj"
    with torch.no_grad():  # huge weights that meet no activation set the scale of each group
        model.model.layers[1].mlp.up_proj.weight[::32] = 0
        model.get_submodule(layer).weight[:, ::32] = 3
    given = model, prompts(model), "eager", "int4_weights"
    settings = {"max_kl": 0.005, "device": "cpu"}
    why = wb.explain(*given, **settings)
    assert (why.culprit, why.cause) == (layer, "lost precision") and "at 8 bits: it then agrees" in why.remedy, why
    assert why.to_frame().kl.is_monotonic_decreasing and why.plot().data[0].y[-1] == layer
    fix = wb.repair(*given, **settings)
    assert fix.result.status == "agrees" and fix.raised_to_8_bits == [layer] and not fix.kept_in_fp32, fix
    assert fix.result.size_mb > fix.baseline.size_mb and re.search("MB against .* tokens/s against", fix.summary)
    assert wb.load_engine(fix.save(tmp_path / "fixed.pt2"), device="cpu").generate(IDS[:2], 12) == fix.result.texts[:2]


def test_a_checkpoint_in_bf16_is_not_wrong_for_being_so():
    model = llama(initializer_range=1.0, num_hidden_layers=4)
    ids = {"input_ids": torch.tensor(IDS[:1]), "use_cache": False}
    assert one(model, ids, "eager", "bf16").status == one(model, prompts(model), "eager", "bf16").status == "differs"
    model.bfloat16().model.rotary_emb.float()
    for inputs in (ids, prompts(model)):
        result = one(model, inputs, "eager", "bf16")
        assert result.status == "agrees" and "checkpoint_rounding" in [note.code for note in result.notes], result
        report = wb.compare(
            model,
            inputs,
            backends="eager",
            precisions=["fp32", "bf16"],
            reference_precision="bf16",
            timing=False,
            device="cpu",
        )
        assert [x.status for x in report] == ["unsupported", "agrees"] and report.reference == "eager bf16", report
        assert report["eager", "bf16"].is_reference


@pytest.mark.parametrize(
    ("given", "settings", "words"),
    [
        ([[1, 2], list(range(60))], {"new_tokens": 8}, "Prompt 1 .* starts with 60 tokens.*context of 64"),
        ([[1, 96]], {}, "outside the model's vocabulary"),
        ([[]], {}, "Prompt 0 .* is empty"),
        ([], {}, "no prompts"),
        (["words"], {}, "need a tokenizer"),
        ("nowhere.txt", {}, "no file"),
        (IDS, {"new_tokens": 0}, "new_tokens"),
    ],
)
def test_a_bad_prompt_is_refused_by_name(given, settings, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.inputs.prompts(given, gpt2(), **{"new_tokens": 4} | settings)


def test_what_does_not_apply_is_refused():
    model = llama()
    with pytest.raises(wb.WorkbenchError, match="cannot generate"):
        wb.inputs.prompts(IDS, torch.nn.Linear(2, 2))
    with pytest.raises(wb.WorkbenchError, match="atol does not apply"):
        wb.compare(model, prompts(model), atol=1)
    with pytest.raises(wb.WorkbenchError, match="max_kl is for decoding"):
        wb.compare(model, torch.tensor(IDS[:1]), max_kl=1)
    assert (
        one(model, prompts(model), "torchscript").status
        == one(model, prompts(model), "eager", "fp8").status
        == "unsupported"
    )


def test_from_a_folder_to_a_page_and_the_explorer(tmp_path, capsys):
    folder = saved_llama(tmp_path / "lm")
    (tmp_path / "prompts.txt").write_text("\ufeffw5 <b> w7\r\n\r\nw8 $x$\r\n", encoding="utf-8")
    command = [
        "compare",
        str(folder),
        "--prompts",
        str(tmp_path / "prompts.txt"),
        "--new-tokens",
        "5",
        "--backend",
        "eager",
    ]
    command += ["--precision", "int4_weights", "--device", "cpu", "--out", str(tmp_path / "run.html")]
    assert main([*command, "--max-kl", "1e-7", "--no-timing"]) == 1 and "No chat template" in capsys.readouterr().out
    assert main([*command, "--chat"]) == 0 and "template was applied to 2 of the 2" in capsys.readouterr().out
    assert "w5 &lt;b&gt; w7" in (tmp_path / "run.html").read_text()
    (tmp_path / "talks.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "w8 w9"}]}))
    assert wb.inputs.prompts(tmp_path / "talks.jsonl", folder).encoded[0].tolist() == [3, 10, 11, 4]

    explorer = wb.Explorer(
        str(folder), str(tmp_path / "prompts.txt"), backend="eager", precision="int8_weights", device="cpu", choose=True
    )
    explorer.sources.boxes["decode"].value = True
    explorer.run()
    assert explorer.wait(120) and explorer.result.tokens_per_s and not explorer.message.value, explorer.message.value
    engine = wb.load_engine(explorer.save_engine(tmp_path / "lm.pt2"), device="cpu")
    assert engine.generate(["w8 $x$"]) == explorer.result.texts[1:]

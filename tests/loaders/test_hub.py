import copy
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch
import transformers
from language import with_fault
from models import CORPUS, ROOT, needs_corpus, one

import workbench as wb
from workbench.scenarios import onnx_precision

pytestmark = pytest.mark.hub
SENTENCES = ROOT / "data/sentences.txt"


def hub(name):
    try:
        return wb.load(f"hf://{name}")
    except wb.Unavailable as error:
        pytest.skip(str(error))


def test_resnet18_int8_reaches_28_db_on_pictures_that_it_was_not_calibrated_on():
    model = hub("timm/resnet18.a1_in1k")
    batches, photographs = onnx_precision.calibration_batches(model), onnx_precision.photograph_batch(model)
    result = one(model, photographs, precision="int8_calib", calibration=batches)
    assert result.status == "agrees" and result.sqnr_db >= 28 and result.ran_as.quantised_share == 1
    assert 281 <= result.outputs[0].argmax() <= 285  # a cat


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "Xenova/all-MiniLM-L6-v2"])
@pytest.mark.slow
def test_text_models_take_random_ids_and_text_as_windows_saves_it(name, tmp_path):
    model = hub(name)
    (tmp_path / "text.txt").write_text(
        "Café au lait.\n\nA longer second sentence.\nA third.\n", "utf-8-sig", newline="\r\n"
    )
    read = wb.inputs.from_file(tmp_path / "text.txt", model)
    torch.testing.assert_close(read, wb.inputs.text(["Café au lait.", "A longer second sentence.", "A third."], model))
    assert not read["attention_mask"].all()
    assert (result := one(model, None, more_inputs=[read])).status == "agrees", result


@pytest.mark.slow
def test_minilm_is_repaired_at_int8():
    model, sentences = hub("sentence-transformers/all-MiniLM-L6-v2"), SENTENCES.read_text().splitlines()
    first, second = (wb.inputs.text(part, model) for part in (sentences[:24], sentences[24:]))
    fix = wb.repair(
        model,
        first,
        "onnxruntime",
        "int8",
        more_inputs=[second],
        min_sqnr_db=28,
        device="cpu",
        timing=False,
        time_limit=600,
    )
    assert fix.result.status == "agrees" and fix.result.sqnr_db >= 28 and len(fix.kept_in_fp32) <= 12, fix
    torch.testing.assert_close(fix.result.outputs.norm(dim=1), torch.ones(24))


def test_with_no_network_a_hub_model_is_unavailable(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "workbench", "compare", "hf://timm/resnet18.a1_in1k"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert done.returncode == 2 and "no network" in done.stderr


@pytest.mark.slow
def test_distilgpt2_differs_at_int8_beneath_its_offset_and_agrees_at_fp16():
    model = hub("distilbert/distilgpt2")
    text = wb.inputs.text([" ".join(SENTENCES.read_text().splitlines()[:6])], model)
    int8, fp16 = wb.compare(model, text, backends="eager", precisions=["int8", "fp16"], device="cpu", timing=False)
    assert (int8.status, fp16.status) == ("differs", "agrees") and "offset of each row" in int8.reason
    assert int8.top1_changed == (int8.outputs.logits.argmax(-1) != int8.references[0].logits.argmax(-1)).sum()


@pytest.mark.slow
def test_resnet18s_logits_probabilities_and_feature_maps_raise_no_alarm():
    model = hub("timm/resnet18.a1_in1k")
    network = model.source

    def everything(x):
        last, maps = network.forward_intermediates(x)
        logits = network.forward_head(last)
        return logits, logits.softmax(-1), maps

    x = onnx_precision.photograph_batch(model)[:1]
    report = wb.compare(everything, x, backends="eager", precisions=["fp16", "bf16"], device="cpu", timing=False)
    assert [result.status for result in report] == ["agrees", "agrees"], report


@pytest.mark.slow
def test_minilm_is_what_sentence_transformers_makes_of_it_at_every_float_precision():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, texts = hub(name), [*SENTENCES.read_text().splitlines()[:2], "far too long " * 100]
    report = wb.compare(model, texts, backends="eager", precisions=["fp32", "fp16", "bf16"], device="cpu", timing=False)
    assert [(result.status, result.top1_changed) for result in report] == [("agrees", None)] * 3
    theirs = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(report["eager", "fp32"].outputs, theirs)


@needs_corpus
@pytest.mark.slow
def test_a_damaged_class_of_resnet18_is_named():
    model, table = hub("timm/resnet18.a1_in1k"), pd.read_csv(CORPUS / "tasks/animals.csv")[:40]
    x, y = wb.inputs.pictures([CORPUS / "tasks" / name for name in table.picture], model), torch.tensor(table.label)
    answers = model.source(x).argmax(1)
    damaged, victim = copy.deepcopy(model.source), int(y[answers == y][0])
    damaged.fc.weight.data[victim] *= -1
    result = one(damaged, wb.inputs.dataset(CORPUS / "tasks/animals.csv", limit=40), "eager", reference=model)
    assert result.metric.reference == (answers == y).double().mean().item()
    assert result.status == "differs" and f"lost most: {victim} " in result.reason


def test_a_text_classifier_brings_its_task_and_class_names(tmp_path):
    model = hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rows = ["review;sentiment", "A joy.;Positive", "Dull, and far too long for its thin plot.;negative", "Superb!;0"]
    (tmp_path / "reviews.csv").write_text("\n".join(rows), encoding="utf-8-sig")
    result = one(model, tmp_path / "reviews.csv", "eager", "int8")
    assert result.code == "too_few_items" and result.metrics["accuracy"].value == pytest.approx(2 / 3), result


@pytest.mark.slow
def test_distilgpt2_writes_transformers_own_texts_and_4_bits_do_not_hide_a_wrong_position():
    model, texts = hub("distilbert/distilgpt2"), ["The train leaves", "In the morning, the old man went to the"]
    prompts = wb.inputs.prompts(texts, model, new_tokens=6, batch_size=2)
    theirs = transformers.pipeline("text-generation", "distilbert/distilgpt2", device="cpu")
    expected = theirs(texts, max_new_tokens=6, do_sample=False, return_full_text=False)
    ours = wb.build(model, prompts, "eager", device="cpu").generate(texts, new_tokens=6)
    assert ours == [x["generated_text"] for [x] in expected]
    faulty = with_fault(theirs.model, "off by one")
    assert one(faulty, prompts, "eager", "int4_weights", max_kl=10).code == "cache_fault"


@pytest.mark.slow
def test_whisper_is_judged_by_its_word_error_rate():
    result = one(hub("openai/whisper-tiny"), ROOT / "data/speech/transcripts.csv", "eager", "int8_weights")
    assert result.reference_texts == [" The train leaves the station at 7.", " Please close the window."]
    assert result.texts == result.reference_texts and result.metrics["wer"].reference == pytest.approx(1 / 11), result
    assert (result.status, result.code) == ("unchecked", "too_few_items")

"""A model from a folder, the hub's cache or a file is the model that its files describe, or it is refused clearly."""

import hashlib
import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants
from models import onnx_chain, onnx_file
from onnx import helper
from PIL import Image
from safetensors.torch import load_file, save_file

import workbench as wb

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "on", "the", "mat"]
IDS = torch.tensor([[2, 5, 6, 7, 8, 3], [2, 9, 10, 3, 0, 0]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
QUICK = {"precisions": ["fp32"], "device": "cpu", "timing": False}
WIDTH = 16


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """An empty cache of the hub, with the network switched off."""
    folder = tmp_path / "hub"
    folder.mkdir()
    monkeypatch.setenv("HF_HUB_CACHE", str(folder))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def publish(hub, name, folder, revision="main"):
    """Put a folder into the hub's cache as a download leaves it: blobs, and a snapshot of symbolic links to them."""
    home, commit = hub / f"models--{name.replace('/', '--')}", hashlib.sha1(revision.encode()).hexdigest()
    for part in ("blobs", "refs"):
        (home / part).mkdir(parents=True, exist_ok=True)
    (home / "refs" / revision).write_text(commit)
    for file in filter(Path.is_file, folder.rglob("*")):
        blob = home / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        blob.write_bytes(file.read_bytes())
        link = home / "snapshots" / commit / file.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    # The cache also remembers which files a repository turned out not to have.
    usual = ["modules.json", "config.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"]
    usual += ["pytorch_model.bin.index.json", "tokenizer.json", "vocab.txt", "vocab.json", "tokenizer_config.json"]
    usual += ["preprocessor_config.json", "processor_config.json", "sentence_bert_config.json", "onnx/model.onnx"]
    usual += ["config_sentence_transformers.json", "adapter_config.json", "generation_config.json", "model.onnx"]
    usual += ["special_tokens_map.json", "added_tokens.json", "merges.txt", "tokenizer.model", "spiece.model"]
    usual += ["sentencepiece.bpe.model", "chat_template.jinja", "onnx/model.onnx.data", "onnx/config.json"]
    for missing in (file for file in usual if not (folder / file).exists()):
        marker = home / ".no_exist" / commit / missing
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def bert(folder, kind=None):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=64, initializer_range=0.3, **sizes)
    module = (kind or transformers.BertModel)(config).eval()
    module.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=64).save_pretrained(folder)
    return module


def sentence_encoder(folder, pooling, *later):
    """Writes the layout of sentence-transformers, and returns the token embeddings for TEXT."""
    with torch.no_grad():
        tokens = bert(folder)(**TEXT).last_hidden_state
    stages = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(["Transformer", "Pooling", *later])
    ]
    write_json(folder / "modules.json", stages)
    write_json(folder / "1_Pooling/config.json", pooling)
    return tokens


def mean_of(tokens):
    mask = TEXT["attention_mask"][..., None]
    return (tokens * mask).sum(1) / mask.sum(1)


def old_pooling(mode):
    modes = ("cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens")
    return {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{name}": name == mode for name in modes}


def run(source, inputs=TEXT):
    return wb.build(source, inputs, "eager", device="cpu")(**inputs)


def assert_names(error, cause, tmp_path):
    """The message must name the cause in its own words, and not through the test's folder."""
    assert re.search(cause, str(error).replace(str(tmp_path), ""), re.IGNORECASE), error


def assert_refused(source, cause, tmp_path):
    with pytest.raises(wb.WorkbenchError) as refusal:
        wb.load(source)
    assert_names(refusal.value, cause, tmp_path)


@pytest.mark.parametrize("write", [bert, lambda folder: sentence_encoder(folder, old_pooling("mean_tokens"))])
def test_a_checkpoint_that_lacks_weights_is_refused(write, tmp_path):
    """They would be filled with random numbers."""
    write(folder := tmp_path / "model")
    kept = {key: value for key, value in load_file(folder / "model.safetensors").items() if "layer.0" not in key}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    assert_refused(folder, r"lacks weights.*layer\.0", tmp_path)


def test_a_head_that_transformers_does_not_have_is_not_dropped(tmp_path):
    bert(folder := tmp_path / "model", transformers.BertForSequenceClassification)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | {"architectures": ["Mine"]})
    assert_refused(folder, "is a Mine.*classifier", tmp_path)


def test_a_stage_with_its_own_code_is_refused(tmp_path):
    sentence_encoder(folder := tmp_path / "model", old_pooling("mean_tokens"), "Whiten")
    stages = (folder / "modules.json").read_text().replace("sentence_transformers.models.Whiten", "custom.Whiten")
    (folder / "modules.json").write_text(stages)
    assert_refused(folder, "custom.Whiten", tmp_path)


def test_a_default_prompt_goes_before_each_text(tmp_path):
    sentence_encoder(folder := tmp_path / "model", old_pooling("max_tokens"))
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"q": "the "}, "default_prompt_name": "q"})
    assert wb.inputs.text(["cat"], folder)["input_ids"].tolist() == [[2, 9, 6, 3]]


def test_a_sentence_encoder_whose_config_names_a_pretraining_head(tmp_path):
    sentence_encoder(folder := tmp_path / "model", old_pooling("mean_tokens"))
    pretrained = bert(folder, transformers.BertForMaskedLM)
    torch.testing.assert_close(run(folder), mean_of(pretrained.bert(**TEXT).last_hidden_state))


def test_pooling_is_read_from_the_current_config_keys(tmp_path):
    """A pooling config with `pooling_mode: "mean"`, as sentence-transformers now saves it, gives the mean."""
    pooling = {"embedding_dimension": WIDTH, "pooling_mode": "mean", "include_prompt": True}
    tokens = sentence_encoder(tmp_path / "model", pooling)
    torch.testing.assert_close(run(tmp_path / "model"), mean_of(tokens))


def test_a_dense_stage_of_a_sentence_encoder_is_applied(tmp_path):
    """A Dense stage after the pooling is part of the model."""
    folder, linear = tmp_path / "model", torch.nn.Linear(WIDTH, 4).requires_grad_(False)
    tokens = sentence_encoder(folder, old_pooling("mean_tokens"), "Dense")
    dense = {"in_features": WIDTH, "out_features": 4, "bias": True}
    write_json(folder / "2_Dense/config.json", dense | {"activation_function": "torch.nn.modules.activation.Tanh"})
    save_file({"linear.weight": linear.weight, "linear.bias": linear.bias}, folder / "2_Dense/model.safetensors")
    torch.testing.assert_close(run(folder), linear(mean_of(tokens)).tanh())


def test_text_is_cut_at_a_sentence_encoders_max_seq_length(tmp_path):
    """Text is truncated at the max_seq_length of sentence_bert_config.json, where that is below the tokenizer's."""
    sentence_encoder(folder := tmp_path / "model", old_pooling("mean_tokens"))
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 8, "do_lower_case": False})
    ids = wb.inputs.text(["a cat sat on the mat " * 4], folder)["input_ids"]
    assert ids.tolist() == [[2, 5, 6, 7, 8, 9, 10, 3]]


def test_a_file_that_could_not_be_downloaded_does_not_count_as_absent(tmp_path, hub):
    """If the pooling config that modules.json names cannot be fetched, loading fails rather than change the model."""
    sentence_encoder(folder := tmp_path / "model", old_pooling("cls_token"))
    (folder / "1_Pooling/config.json").unlink()
    publish(hub, "owner/encoder", folder)
    assert_refused("hf://owner/encoder", "cannot be downloaded.*1_Pooling/config.json", tmp_path)


def test_a_local_folder_does_not_stand_in_for_a_hub_name(tmp_path, hub, monkeypatch):
    """hf://owner/name is the hub's model even where the working directory has a folder owner/name."""
    published = bert(tmp_path / "published")
    publish(hub, "owner/name", tmp_path / "published")
    bert(tmp_path / "work/owner/name")
    monkeypatch.chdir(tmp_path / "work")
    got = run("hf://owner/name")
    torch.testing.assert_close(got["last_hidden_state"], published(**TEXT).last_hidden_state, atol=1e-5, rtol=1e-4)


def test_a_hub_name_can_pin_a_revision(tmp_path, hub):
    """hf://owner/name@revision, the hub's own notation, loads that revision, and the report names it."""
    bert(tmp_path / "newer")
    older = bert(tmp_path / "older")
    publish(hub, "owner/name", tmp_path / "newer")
    publish(hub, "owner/name", tmp_path / "older", "v1")
    got = run("hf://owner/name@v1")
    torch.testing.assert_close(got["last_hidden_state"], older(**TEXT).last_hidden_state, atol=1e-5, rtol=1e-4)
    report = wb.compare("hf://owner/name@v1", TEXT, backends=["eager"], **QUICK)
    assert report.model == "owner/name@v1"
    assert f"model.safetensors of hf://owner/name, at revision {hashlib.sha1(b'v1').hexdigest()}" in str(report)


def test_a_checkpoint_in_bin_shards_loads(tmp_path):
    """Shards that pytorch_model.bin.index.json lists are weights."""
    module = bert(folder := tmp_path / "model")
    (folder / "model.safetensors").unlink()
    weights = module.state_dict()
    homes = {key: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, key in enumerate(weights)}
    for shard in set(homes.values()):
        torch.save({key: value for key, value in weights.items() if homes[key] == shard}, folder / shard)
    write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": homes})
    expected = transformers.BertModel.from_pretrained(folder)(**TEXT).last_hidden_state
    got = run(folder)
    torch.testing.assert_close(got["last_hidden_state"], expected, atol=1e-5, rtol=1e-4)


def test_clip_brings_its_tokenizer(tmp_path):
    """A model whose vocab_size lies in its text_config, like CLIP, still comes with the tokenizer in its folder."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4})
    transformers.CLIPModel(config).save_pretrained(folder := tmp_path / "model")
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16).save_pretrained(folder)
    assert wb.inputs.text(["a b a"], folder)["input_ids"].tolist() == [[0, 2, 3, 2, 1]]


def test_loading_never_offers_to_run_a_repositorys_code(tmp_path, monkeypatch):
    """A folder that needs its own Python code is refused outright, with no prompt that a `y` would get past."""
    bert(folder := tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    custom = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    write_json(
        folder / "config.json", config | {"model_type": "custom", "architectures": ["Model"], "auto_map": custom}
    )
    (folder / "custom.py").write_text("")
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt="": prompts.append(prompt) or "n")
    with pytest.raises(wb.WorkbenchError):
        wb.load(folder)
    assert not prompts, "it asked whether to run the repository's code"


def test_pictures_for_an_onnx_repository_go_through_its_preprocessing(tmp_path):
    """An ONNX model with a preprocessor_config.json beside it gets pictures normalised as that file says."""
    folder, shape = tmp_path / "model", ["batch", 3, 8, 8]
    node = helper.make_node("Identity", ["pixel_values"], ["y"])
    (folder / "onnx").mkdir(parents=True)
    onnx_file(folder / "onnx/model.onnx", [node], {"pixel_values": shape}, {"y": shape})
    transformers.ViTConfig(image_size=8, patch_size=4).save_pretrained(folder)
    statistics = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8}, **statistics)
    processor.save_pretrained(folder)
    picture = Image.new("RGB", (12, 12), (200, 30, 90))
    expected = processor(picture, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(wb.inputs.pictures([picture], folder), expected, atol=0.02, rtol=0)


def test_openvino_takes_external_data_from_the_hubs_cache(tmp_path, hub):
    """An ONNX file whose external data is a symbolic link into the hub's blobs runs on OpenVINO too."""
    (tmp_path / "model/onnx").mkdir(parents=True)
    onnx_chain(tmp_path / "model/onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    publish(hub, "owner/graph", tmp_path / "model")
    report = wb.compare("hf://owner/graph/onnx/model.onnx", backends=["onnxruntime", "openvino"], **QUICK)
    assert [result.status for result in report] == ["agrees", "agrees"], report.results
    assert report.model == "owner/graph/onnx/model.onnx"

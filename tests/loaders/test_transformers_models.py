"""An ordinary transformers model runs in a worker as it does in the user's own process."""

import pytest
import torch
import transformers
from models import one
from tiny_transformers import SIZES, saved, segformer

import workbench as wb

IDS = {"input_ids": torch.arange(4)[None]}


def wav2vec2_without(weight, folder):
    sound = {"conv_dim": [16, 16], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, **sound)).eval()
    model.save_pretrained(folder, state_dict={k: x for k, x in model.state_dict().items() if weight not in k})
    return model


def test_a_model_whose_head_reads_hidden_states_can_be_exported(tmp_path):
    result = one(saved(tmp_path, segformer()), torch.randn(1, 3, 32, 32))
    assert result.status == "agrees", result.reason


def test_hidden_states_that_a_model_is_set_to_give_are_judged():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=32, output_hidden_states=True, **SIZES)).eval()
    assert list(one(model, IDS, "eager").outputs) == list(model(**IDS))


def test_a_model_that_has_given_hidden_states_once_can_still_be_compared():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=32, **SIZES)).eval()
    want = model(**IDS, output_hidden_states=True).hidden_states
    model.config.output_hidden_states = True
    result = one(model, IDS, "eager")
    assert result.status == "agrees"
    torch.testing.assert_close(result.outputs.hidden_states, want)


def test_a_checkpoint_may_lack_a_weight_that_only_training_reads(tmp_path):
    """wav2vec2-base-960h is published without masked_spec_embed."""
    model, sound = wav2vec2_without("masked_spec_embed", tmp_path), torch.randn(1, 800)
    result = one(tmp_path, sound, "eager")
    assert result.status == "agrees"
    torch.testing.assert_close(result.outputs.logits, model(sound).logits)


def test_a_checkpoint_may_not_lack_even_one_bias_that_is_read(tmp_path):
    wav2vec2_without("lm_head.bias", tmp_path)
    with pytest.raises(wb.WorkbenchError, match="lacks weights.*lm_head.bias"):
        wb.load(tmp_path)

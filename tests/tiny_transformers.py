"""Small transformers models, tokenizers and pictures, for holding the workbench against the library."""

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = ["<pad>", "<unk>", "<eos>", *(f"w{n}" for n in range(29))]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def word_tokenizer(**settings):
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **settings)


def sentences(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS[3:], random.integers(2, 12))) for _ in range(count)]


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def table(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")
    return path


def segformer():
    sizes = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    sizes |= {"patch_sizes": [3], "strides": [1], "mlp_ratios": [1], "decoder_hidden_size": 16}
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=4, **sizes)).eval()


def blocks(height, width):
    """A picture of random squares of 8 pixels."""
    colours = torch.randint(256, (height // 8, width // 8, 3), dtype=torch.uint8).numpy()
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)

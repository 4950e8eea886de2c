"""Which backends and devices really work here: each one builds and runs a tiny model."""

from collections.abc import Iterator

import torch

from workbench.backends import registry
from workbench.comparison.compare import compare
from workbench.core import cache
from workbench.core.devices import hardware
from workbench.core.environment import versions
from workbench.inputs.prompting import Prompts, prompts


def examine() -> Iterator[str]:
    """Yield the lines of the diagnosis as they become known."""
    yield ", ".join(f"{name} {version}" for name, version in versions().items())
    yield f"cache: {cache.folder()}, {cache.used() / 1e6:,.1f} MB of {cache.limit() / 1e6:,.0f} MB"
    model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).eval(), torch.randn(2, 4)
    for device in ("cpu", "cuda"):
        present = device == "cpu" or torch.cuda.is_available()
        yield f"\n{device}: {hardware(device) if present else 'none'}"
        for name, backend in registry.BACKENDS.items():
            tried = _language_model() if backend.only_decodes else (model, inputs)
            [result] = compare(*tried, backends=name, precisions="fp32", device=device, timing=False)
            yield f"  {name:<12} {'works' if result.status == 'agrees' else f'{result.status}: {result.reason}'}"


def _language_model() -> tuple[torch.nn.Module, Prompts]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, eos_token_id=None, **sizes)).eval()
    return model, prompts([[5, 6, 7]], model, new_tokens=4)

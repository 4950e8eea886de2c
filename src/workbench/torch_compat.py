"""The names that differ between the supported releases of torch, 2.11 to 2.16."""

# torch 2.16 dropped these from `torch.jit`. Every supported release has them in these modules.
from torch.jit._script import script as jit_script
from torch.jit._serialization import load as jit_load
from torch.jit._trace import trace as jit_trace

__all__ = ["JIT_LOAD_SOURCE", "jit_load", "jit_script", "jit_trace"]

JIT_LOAD_SOURCE = "from torch.jit._serialization import load  # torch.jit.load, which torch 2.16 dropped"

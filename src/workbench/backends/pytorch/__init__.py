"""PyTorch's own runtimes: eager, TorchScript, `torch.compile` and AOTInductor."""

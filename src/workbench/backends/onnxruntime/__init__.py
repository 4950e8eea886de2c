"""ONNX Runtime, and TensorRT through its provider."""

"""The ONNX file of a model at a precision, which ONNX Runtime, OpenVINO and TensorRT share."""

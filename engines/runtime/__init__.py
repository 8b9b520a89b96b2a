"""The back ends that run an engine: TensorRT on a GPU, ONNX Runtime on the CPU."""

"""ONNX to a checked engine, the store that keeps it, and the back ends that run it."""

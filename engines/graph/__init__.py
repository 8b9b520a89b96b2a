"""Reads a detector's ONNX file and rewrites it into the graph that is built."""

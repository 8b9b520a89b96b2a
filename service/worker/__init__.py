"""An HTTP worker's side of detection. Nothing here loads ONNX, ONNX Runtime or TensorRT."""

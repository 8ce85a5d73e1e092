"""PyTorch on stock ONNX Runtime, for inference and training."""

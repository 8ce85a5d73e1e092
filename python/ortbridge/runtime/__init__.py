"""The process's ONNX Runtime: its engine, providers, GPU and collectives."""

"""Exporting an expert for ONNX Runtime."""

"""Backbones, low-rank layers, the gate and decoders: tensors in, tensors out."""

"""Backbones, low-rank layers and decoders: tensors in, tensors out."""

"""Pretrained backbones: their layers, their checkpoints, and their files in a model."""

"""Pretrained backbones: their layers, and their checkpoints. `networks.contract` says how to add one."""

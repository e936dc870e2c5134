"""Pretrained backbones: their layers, and their checkpoints. `../contract.py` says how to add one."""

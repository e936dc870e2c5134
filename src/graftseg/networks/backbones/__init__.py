"""Pretrained backbones.

A ViT or a Swin from another checkpoint needs only a recipe, and a `_Naming` in `checkpoints.py` if its tensors have
other names. A new architecture needs a subclass of `contract.Encoder` here, a reader in `checkpoints.py`, and a
decoder that names it as its `encoder`.
"""

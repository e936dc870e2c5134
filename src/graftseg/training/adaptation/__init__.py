"""Unsupervised domain adaptation: `adapt` trains an expert for scans that have no labels."""

"""Pseudo-labels for unlabelled scans: the teacher that predicts them, and how they are filtered."""

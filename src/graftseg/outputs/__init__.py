"""Predicting for many files, and what that leaves in the output folder: masks, manifest and tables."""

"""Scoring a model, or a folder of masks, against labelled data."""

"""Errors, progress, devices, processes and safe file access. Only `devices` imports torch."""

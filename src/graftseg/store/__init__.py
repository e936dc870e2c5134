"""The model folder: its records, checked reads and atomic writes."""

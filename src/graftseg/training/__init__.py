"""Training an expert: one pipeline (pipeline.py) around one loop (loop.py), for both `learn` and `adapt`."""

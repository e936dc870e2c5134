"""Making an expert: its plan, its samples, the one training loop, and its place in the model."""

"""The objectives that the training loop can minimise: supervised, self-training, and the adversarial cycle."""

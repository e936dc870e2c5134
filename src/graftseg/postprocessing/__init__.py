"""From probabilities to labels: thresholds, clean-up, and joining several experts' maps. No torch."""

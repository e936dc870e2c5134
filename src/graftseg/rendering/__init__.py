"""Preview images, made from arrays."""

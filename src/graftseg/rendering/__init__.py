"""Preview images of scans and label maps, made from arrays."""

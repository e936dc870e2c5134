"""From scans to network inputs: preprocessing, sampling and augmentation."""

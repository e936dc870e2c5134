"""From a scan to its result: the predictor, region of interest, sliding window and test-time augmentation."""

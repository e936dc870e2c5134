"""`adapt`: an expert for scans that nobody has labelled."""

"""From a scan to its label map: routing, slicing, tiling, and joining experts' outputs."""

"""Plain functions on label maps: the hierarchy of structures, bounding boxes and connected components."""

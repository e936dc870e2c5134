"""One medical image segmentation model that keeps growing."""

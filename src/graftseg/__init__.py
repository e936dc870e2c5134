"""One medical image segmentation model that keeps growing."""

from graftseg.model import Model, check, evaluate_masks
from graftseg.runtime.errors import CancelledError, DataError, GraftsegError, ModelError

__all__ = ["CancelledError", "DataError", "GraftsegError", "Model", "ModelError", "check", "evaluate_masks"]

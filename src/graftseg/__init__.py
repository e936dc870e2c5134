"""One medical image segmentation model that keeps growing."""

from graftseg.model import Model, check, evaluate_masks
from graftseg.runtime.errors import DataError, GraftsegError, ModelError

__all__ = ["DataError", "GraftsegError", "Model", "ModelError", "check", "evaluate_masks"]

"""One medical image segmentation model that keeps growing."""

from graftseg.errors import DataError, GraftsegError, ModelError
from graftseg.model import Model, check, evaluate_masks

__all__ = ["DataError", "GraftsegError", "Model", "ModelError", "check", "evaluate_masks"]

"""A model whose networks see a changed copy of each scan: enlarged by one token, and with less contrast."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import STRIDE
from graftseg.networks.segmenter import Segmenter
from graftseg.store.records import Expert
from graftseg.transforms.augmentation import with_less_contrast


def perturbed(cache: ModelCache) -> ModelCache:
    """It shares the loaded networks. All else in a prediction stays, so its masks compare with the usual ones."""
    return _PerturbingCache(**vars(cache))


class _PerturbingCache(ModelCache):
    def network(self, expert: Expert) -> Any:
        return _Perturbed(super().network(expert))


@dataclass(frozen=True)
class _Perturbed:
    """Has the methods of `Segmenter` that prediction calls. Logits come back on the grid of the images."""

    network: Segmenter

    def __call__(self, images: Tensor, coordinates: Tensor) -> Tensor:
        return _resized(self.network(self._changed(images), _more_coordinates(coordinates)), *images.shape[-2:])

    def encode(self, images: Tensor, coordinates: Tensor) -> list[Tensor]:
        return self.network.encode(self._changed(images), _more_coordinates(coordinates))

    def decode(self, images: Tensor, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits, features = self.network.decode(self._changed(images), maps)
        return _resized(logits, *images.shape[-2:]), features

    def _changed(self, images: Tensor) -> Tensor:
        changed = with_less_contrast(images, images.amin((2, 3), keepdim=True))
        return _resized(changed, *(side + STRIDE for side in images.shape[2:]))


def _more_coordinates(coordinates: Tensor) -> Tensor:
    return _resized(coordinates.movedim(-1, 1), *(side + 1 for side in coordinates.shape[1:3])).movedim(1, -1)


def _resized(maps: Tensor, *size: int) -> Tensor:
    resized: Tensor = F.interpolate(maps.flatten(1, -3), size, mode="bilinear")
    return resized.reshape(*maps.shape[:-2], *size)

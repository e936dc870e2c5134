"""Measuring a mask's stability by predicting on a perturbed input: one token larger, and with less contrast."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graftseg.inference.test_time_augmentation import resized_maps
from graftseg.networks.cache import ModelCache
from graftseg.networks.contract import STRIDE
from graftseg.networks.segmenter import Segmenter
from graftseg.store.records import Expert
from graftseg.transforms.augmentation import with_less_contrast


def perturbed_cache(cache: ModelCache) -> ModelCache:
    """Return a cache whose networks perturb their input.

    It shares the loaded networks. The rest of a prediction is unchanged, so its masks compare with the usual ones.
    """
    return _PerturbedCache(**vars(cache))


class _PerturbedCache(ModelCache):
    def network(self, expert: Expert) -> Any:
        return _PerturbedNetwork(super().network(expert))


@dataclass(frozen=True)
class _PerturbedNetwork:
    """A wrapper with the methods of `Segmenter` that prediction calls. Logits come back on the grid of the images."""

    network: Segmenter

    def __call__(self, images: Tensor, coordinates: Tensor) -> Tensor:
        return resized_maps(self.network(_perturbed(images), _enlarged(coordinates)), images.shape[-2:])

    def encode(self, images: Tensor, coordinates: Tensor) -> list[Tensor]:
        return self.network.encode(_perturbed(images), _enlarged(coordinates))

    def decode(self, images: Tensor, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits, features = self.network.decode(_perturbed(images), maps)
        return resized_maps(logits, images.shape[-2:]), features


def _perturbed(images: Tensor) -> Tensor:
    flatter = with_less_contrast(images, images.amin((2, 3), keepdim=True))
    return resized_maps(flatter, tuple(side + STRIDE for side in images.shape[2:]))


def _enlarged(coordinates: Tensor) -> Tensor:
    size = tuple(side + 1 for side in coordinates.shape[1:3])
    return resized_maps(coordinates.movedim(-1, 1), size).movedim(1, -1)

"""Synthetic scans with their labels: hearts as MRI or CT volumes, and moles as photographs."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

Array = NDArray[np.float64]

_HEART_LABELS = {"background": 0, "right_ventricle": 1, "myocardium": 2, "left_ventricle": 3}


def heart(
    rng: np.random.Generator, side: int = 128, slices: int = 6, ct: bool = False
) -> tuple[NDArray[np.int16], NDArray[np.uint8]]:
    """Make a short-axis stack (X, Y, Z) and its labels."""
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, n) for n in (side, side, slices)), indexing="ij")
    warp = 0.02 * _texture(rng, x.shape, side / 10)
    across, down = x - rng.uniform(-0.15, 0.15) + warp, y - rng.uniform(-0.15, 0.15) - warp
    radius = rng.uniform(0.16, 0.24) * (1 - 0.25 * z)
    wall = radius + rng.uniform(0.08, 0.12)
    regions = [
        np.hypot(across, down) < radius,
        np.hypot(across, down) < wall,
        np.hypot(across - wall, down / 1.3) < wall * 0.9,
    ]
    labels = np.select(regions, [3, 2, 1]).astype(np.uint8)
    body, texture = np.hypot(x / 0.95, y / 0.8) < 1, _texture(rng, x.shape, side / 30)
    if ct:  # with contrast in the left ventricle, and fat around the heart
        units = np.choose(labels, [np.where(body, -50 + 35 * texture, -1000), 140, 70, 320])
        return (gaussian_filter(units, (0.8, 0.8, 0)) + rng.normal(0, 12, x.shape)).astype(np.int16), labels
    tissue = body * (0.45 + 0.14 * texture)
    image = gaussian_filter(np.choose(labels, [tissue, 0.8, 0.2, 0.9]), (0.8, 0.8, 0))
    return (np.abs(image + rng.normal(0, 0.04, x.shape)) * rng.uniform(400, 1500)).astype(np.int16), labels


def mole(rng: np.random.Generator, side: int = 160) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Make a colour image (H, W, 3) and its mask."""
    y, x = np.meshgrid(np.linspace(-1, 1, side), np.linspace(-1.25, 1.25, side * 5 // 4), indexing="ij")
    reach = np.hypot(*((axis - rng.uniform(-0.3, 0.3)) / rng.uniform(0.3, 0.6) for axis in (x, y)))
    mask: NDArray[np.bool_] = reach + 0.12 * _texture(rng, x.shape, side / 16) < 1
    pigment = gaussian_filter(mask * (1 + 0.2 * _texture(rng, x.shape, side / 50)), 1.5) * rng.uniform(0.6, 1)
    skin = np.array([225, 180, 160]) * rng.uniform(0.8, 1.05) * (1 + 0.03 * _texture(rng, x.shape, side / 8))[..., None]
    image = skin * (1 - pigment[..., None] * [0.4, 0.52, 0.56]) + rng.normal(0, 4, skin.shape)
    return image.clip(0, 255).astype(np.uint8), mask


def write_hearts(folder: Path, count: int, seed: int, side: int = 128, slices: int = 6, ct: bool = False) -> Path:
    """Write a data set of hearts in nnU-Net's layout."""
    rng = np.random.default_rng(seed)
    affine = np.diag([240 / side, 240 / side, 10, 1])
    for number in range(count):
        name = f"heart_{seed}{number:02d}"
        files = (folder / "imagesTr" / f"{name}_0000.nii.gz", folder / "labelsTr" / f"{name}.nii.gz")
        for array, path in zip(heart(rng, side, slices, ct), files, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, affine), path)
    declaration = {"channel_names": {"0": "CT" if ct else "MRI"}, "labels": _HEART_LABELS, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(declaration))
    return folder


def write_moles(folder: Path, count: int, seed: int, side: int = 160) -> Path:
    """Write a data set of moles, as `images/` beside `masks/`."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        name = f"mole_{seed}{number:02d}"
        files = (folder / "images" / f"{name}.jpg", folder / "masks" / f"{name}.png")
        for array, path in zip(mole(rng, side), files, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)
    return folder


def _texture(rng: np.random.Generator, shape: tuple[int, ...], grain_px: float) -> Array:
    """Make smooth noise with a standard deviation of 1."""
    noise = gaussian_filter(rng.normal(size=shape), (grain_px, grain_px, 1)[: len(shape)])
    texture: Array = noise / noise.std()
    return texture

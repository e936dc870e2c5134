"""Small NIfTI files and pictures for the tests of reading."""

import itertools
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

AFFINE = np.array([[1.5, 0, 0, -10], [0, 2, 0, 20], [0, 0, 3, 5], [0, 0, 0, 1]])
SHAPE = (6, 5, 4)
ORIENTATIONS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def ramp(*shape: int) -> np.ndarray:
    """An array in which every value differs."""
    return np.arange(np.prod(shape or SHAPE), dtype=np.int16).reshape(shape or SHAPE)


def blocks(*values: float, dtype: type = np.uint8) -> np.ndarray:
    """An RAS label map with one slab for each value."""
    labels = np.zeros(SHAPE, dtype)
    for place, value in enumerate(values):
        labels[place + 1, 1:3, 1:] = value
    return labels


def inside(ras: np.ndarray) -> np.ndarray:
    """An (X, Y, Z) array in RAS as (Z, Y, X) running to superior, posterior and left."""
    return ras[::-1, ::-1].T


def save_nifti(path: Path, values: np.ndarray, affine: np.ndarray = AFFINE, orientation=None) -> Path:
    image = nib.Nifti1Image(values, affine, dtype=values.dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(image if orientation is None else image.as_reoriented(orientation), path)
    return path


def patch_header(path: Path, **fields) -> Path:
    """Set fields of an uncompressed file, past nibabel's repairs."""
    content = path.read_bytes()
    header = nib.Nifti1Header(content[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def save_picture(path: Path, picture: np.ndarray | Image.Image, **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def noise(*shape: int, top: int = 256, dtype: type = np.uint8) -> np.ndarray:
    return np.random.default_rng(0).integers(0, top, shape).astype(dtype)


def disc(radius: float = 14, centre: tuple[int, int] = (22, 30)) -> np.ndarray:
    """A round mask in a 48 x 64 picture."""
    rows, columns = np.ogrid[:48, :64]
    return np.hypot(rows - centre[0], columns - centre[1]) < radius

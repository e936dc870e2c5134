"""Small volumes and 2D images for the tests of reading."""

import itertools
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

AFFINE = np.array([[1.5, 0, 0, -10], [0, 2, 0, 20], [0, 0, 3, 5], [0, 0, 0, 1]])
SHAPE = (6, 5, 4)
ORIENTATIONS = [
    np.column_stack([axes, flips])
    for axes in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]


def ramp(*shape: int) -> np.ndarray:
    """Return an array in which every value differs."""
    return np.arange(np.prod(shape or SHAPE), dtype=np.int16).reshape(shape or SHAPE)


def blocks(*values: float, dtype: type = np.uint8) -> np.ndarray:
    """Return an RAS label map with one slab for each value."""
    labels = np.zeros(SHAPE, dtype)
    for index, value in enumerate(values):
        labels[index + 1, 1:3, 1:] = value
    return labels


def inside(ras: np.ndarray) -> np.ndarray:
    """Return an (X, Y, Z) array in RAS as (Z, Y, X) running to superior, posterior and left."""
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


def save_2d_image(path: Path, image: np.ndarray | Image.Image, **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def noise(*shape: int, top: int = 256, dtype: type = np.uint8) -> np.ndarray:
    return np.random.default_rng(0).integers(0, top, shape).astype(dtype)


def disc(radius: float = 14, centre: tuple[int, int] = (22, 30)) -> np.ndarray:
    """Return a round mask in a 48 x 64 image."""
    rows, columns = np.ogrid[:48, :64]
    return np.hypot(rows - centre[0], columns - centre[1]) < radius


def random_affine(seed: int, shear: float = 0) -> np.ndarray:
    """Return an affine of any rotation, handedness, spacing and origin. `shear` tilts the gantry."""
    random = np.random.default_rng(seed)
    axes = Rotation.from_quat(random.normal(size=4)).as_matrix() * random.choice([-1, 1], 3)
    axes[:, 2] += shear * axes[:, 1]
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes * random.uniform(0.3, 6, 3), random.uniform(-500, 500, 3)
    return affine


def save_itk(path: Path, values: np.ndarray, affine: np.ndarray = AFFINE, compress: bool = False, **notes) -> Path:
    """Write (X, Y, Z) or (X, Y, Z, components) values with SimpleITK."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(values.swapaxes(0, 2), isVector=values.ndim == 4)
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    for key, value in notes.items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, path.with_suffix(path.suffix.lower()), compress)
    return path.with_suffix(path.suffix.lower()).rename(path)


def save_slicer(path: Path, layers: np.ndarray, segments: list[tuple], affine: np.ndarray = AFFINE) -> Path:
    """Each segment is its name, layer and label value; or its name alone, as early releases saved it."""
    keys = ("Name", "Layer", "LabelValue")
    notes = {
        f"Segment{n}_{key}": v for n, segment in enumerate(segments) for key, v in zip(keys, segment, strict=False)
    }
    return save_itk(path, layers, affine, compress=True, **notes)


def is_in_place(scan, values: np.ndarray, affine: np.ndarray, channel: int = 0) -> bool:
    """Return whether each voxel has the value that (X, Y, Z) `values` have at its world position."""
    indices = np.vstack([np.indices(scan.geometry.shape).reshape(3, -1), np.ones(values.size)])
    own = (np.linalg.inv(affine) @ scan.geometry.affine @ indices)[:3]
    is_on_grid = np.abs(own - own.round()).max() < 0.05 and own.min() > -0.5
    return is_on_grid and np.array_equal(scan.pixels[channel].ravel(), values[tuple(own.round().astype(int))])

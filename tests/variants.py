"""Synthetic data sets beyond the demo's."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def derive(source, folder, names, change=lambda image, labels: (image, labels), channels=("MRI",)):
    """Copy an nnU-Net set, with each case rewritten by `change` and with `names` as the labels."""
    for label_file in sorted((source / "labelsTr").iterdir()):
        name = label_file.name.removesuffix(".nii.gz")
        image = nib.load(source / "imagesTr" / f"{name}_0000.nii.gz")
        pixels, labels = change(image.get_fdata(dtype=np.float32), voxels(label_file))
        planes = np.moveaxis(pixels.reshape(*labels.shape, -1), 3, 0)
        files = {f"imagesTr/{name}_{number:04d}": plane for number, plane in enumerate(planes)}
        for stem, array in (files | {f"labelsTr/{name}": labels.astype(np.uint16)}).items():
            (folder / stem).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, image.affine), folder / f"{stem}.nii.gz")
    _declare(folder, names, channels)
    return folder


def write_livers(folder, count, seed, side=48):
    """Write volumes with an organ (1) of any brightness near one end, and a few dark lesions (2) in it."""
    rng, coordinates = np.random.default_rng(seed), np.indices((side, side, side)).transpose(1, 2, 3, 0) / side
    for number in range(count):
        centre = np.array([0.4, 0.5, 0.3]) + rng.uniform(-0.04, 0.04, 3)
        labels = (np.linalg.norm((coordinates - centre) / [1.1, 1.1, 0.8], axis=-1) < 0.24).astype(np.uint8)
        radius = (0.035, 0.1, 0.05, 0.085)[number % 4]
        for offset in rng.uniform(-0.08, 0.08, (rng.integers(1, 3), 3)):
            labels[np.linalg.norm(coordinates - centre - offset, axis=-1) < radius] = 2
        image = np.choose(labels, [0, 0, -45]) + (labels > 0) * rng.uniform(160, 220) + rng.normal(-80, 8, labels.shape)
        arrays = {f"imagesTr/liver_{number:02d}_0000": image, f"labelsTr/liver_{number:02d}": labels}
        for stem, array in arrays.items():
            (folder / stem).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array.astype(np.int16), np.diag([4, 4, 4, 1])), folder / f"{stem}.nii.gz")
    _declare(folder, {"liver": 1, "tumour": 2}, ["CT"])
    return folder


ABDOMEN = {"liver": 1, "spleen": 2, "kidney": 3, "aorta": 4}


def write_abdomens(folder, count, seed):
    """Write CT-like volumes with three organs in fixed positions, and a tube that runs out at both ends."""
    rng, shape = np.random.default_rng(seed), np.array([48, 48, 40])
    coordinates = np.indices(shape).transpose(1, 2, 3, 0) / shape
    for number in range(count):
        moved = coordinates - rng.uniform(-0.03, 0.03, 3)
        labels = 4 * (np.linalg.norm(moved[..., :2] - [0.47, 0.36], axis=-1) < 0.05)
        organs = ((0.67, 0.57, 0.68), 0.2), ((0.24, 0.42, 0.72), 0.11), ((0.7, 0.34, 0.24), 0.11)
        for value, (centre, radius) in enumerate(organs, 1):
            labels[np.linalg.norm(moved - centre, axis=-1) < radius * rng.uniform(0.9, 1.1)] = value
        body = np.linalg.norm((moved[..., :2] - 0.5) / [0.47, 0.4], axis=-1) < 1
        image = np.choose(labels, [np.where(body, -60, -1000), 100, 100, 160, 220]) + rng.normal(0, 10, shape)
        arrays = {f"imagesTr/abdomen_{number:02d}_0000": image, f"labelsTr/abdomen_{number:02d}": labels}
        for stem, array in arrays.items():
            (folder / stem).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array.astype(np.int16), np.diag([6, 6, 6, 1])), folder / f"{stem}.nii.gz")
    _declare(folder, ABDOMEN, ["CT"])
    return folder


def _declare(folder, names, channels):
    declaration = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **names}}
    (folder / "dataset.json").write_text(json.dumps(declaration | {"file_ending": ".nii.gz"}))


HEART = {"right_ventricle": 1, "myocardium": 2, "left_ventricle": 3}

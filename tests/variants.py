"""Data sets derived from the synthetic hearts."""

import json

import nibabel as nib
import numpy as np


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def derive(source, folder, names, change=lambda image, labels: (image, labels), channels=("MRI",)):
    """A copy of an nnU-Net set, in which `change` has rewritten each case and `names` are the labels."""
    for label_file in sorted((source / "labelsTr").iterdir()):
        name = label_file.name.removesuffix(".nii.gz")
        image = nib.load(source / "imagesTr" / f"{name}_0000.nii.gz")
        pixels, labels = change(image.get_fdata(dtype=np.float32), voxels(label_file))
        planes = np.moveaxis(pixels.reshape(*labels.shape, -1), 3, 0)
        files = {f"imagesTr/{name}_{number:04d}": plane for number, plane in enumerate(planes)}
        for stem, array in (files | {f"labelsTr/{name}": labels.astype(np.uint16)}).items():
            (folder / stem).parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(array, image.affine), folder / f"{stem}.nii.gz")
    declaration = {"channel_names": dict(enumerate(channels)), "labels": {"background": 0, **names}}
    (folder / "dataset.json").write_text(json.dumps(declaration | {"file_ending": ".nii.gz"}))
    return folder


HEART = {"right_ventricle": 1, "myocardium": 2, "left_ventricle": 3}

import numpy as np
import torch

from graftseg.config.adaptation import DEFAULT_QUALITY
from graftseg.planning.shapes import measure
from graftseg.store.priors import Prior, Spread
from graftseg.training.adaptation.shapes import shape_fits
from graftseg.transforms.label_codes import EncodedLabels


def test_a_gap_in_a_wall_counts_against_the_wall_and_its_cavity():
    y, x = np.indices((3, 64, 64))[1:] - 32
    cavity, wall = np.hypot(y, x) < 12, (np.hypot(y, x) >= 12) & (np.hypot(y, x) < 17)
    slices, spacing = torch.from_numpy(wall + 2.0 * cavity)[:, None], np.array([10.0, 1, 1])
    slices += 0.02 * torch.randn(slices.shape, generator=torch.Generator().manual_seed(0))
    priors = [
        Prior(
            presence=1,
            components=1,
            log_size=Spread(middle=9, scatter=0.2),
            position=(Spread(middle=0, scatter=5),) * 3,
            is_dark=False,
            log_thickness=Spread(middle=np.log(shape.thickness(spacing, 0)), scatter=0.1),
            contacts=tuple(shape.enclosure[:2]),
        )
        for shape in measure(EncodedLabels.plain((wall + 2 * cavity).astype(np.uint8), [True] * 2), spacing.tolist())
    ]
    whole, broken = (
        shape_fits({0: each, 1: cavity}, slices, spacing, priors, DEFAULT_QUALITY) for each in (wall, wall & (x < 4))
    )
    assert min(whole.values()) > 0.95 and max(broken.values()) < 0.7

import subprocess
import sys

import numpy as np
import pytest

from graftseg.metrics import dice


@pytest.mark.parametrize(
    ("predicted", "reference", "expected"),
    [
        ([1, 1, 0, 0], [1, 1, 0, 0], 100),
        ([1, 1, 1, 0], [0, 0, 1, 1], 40),
        ([1, 1, 0, 0], [0, 0, 1, 1], 0),
        ([0, 0, 0, 0], [0, 0, 1, 1], 0),
        ([1, 1, 0, 0], [0, 0, 0, 0], 0),
        ([0, 0, 0, 0], [0, 0, 0, 0], 100),
    ],
)
def test_dice_is_a_percentage(predicted: list[int], reference: list[int], expected: float) -> None:
    assert dice(np.array(predicted, bool), np.array(reference, bool)) == expected


def test_masks_of_different_shapes_are_not_broadcast() -> None:
    with pytest.raises(ValueError, match=r"\(1, 4\) and \(3, 4\)"):
        dice(np.ones((1, 4), bool), np.ones((3, 4), bool))


def test_dice_loads_neither_scipy_nor_torch() -> None:
    program = (
        "import sys, numpy, graftseg.metrics\n"
        "graftseg.metrics.dice(numpy.ones(2, bool), numpy.ones(2, bool))\n"
        "print([name for name in ('scipy', 'torch') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"

"""The array types of label maps and masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LabelMap = NDArray[np.unsignedinteger[Any]]

Mask = NDArray[np.bool_]

"""The colours of structures: chosen by name in output files, and by position in a preview's legend."""

import colorsys
import hashlib

from graftseg.labels.names import name_key

PALETTE = (
    *("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#d55e00"),
    *("#9933ff", "#bbee99", "#00ffdd", "#dd0044", "#9977ff", "#ccaa55", "#99ff77"),
)
"""Okabe and Ito's seven colours, then seven more that are as distinct, for protans, deutans and tritans too."""


def legend_colour(index: int) -> str:
    """Return the colour of a legend's entry. It does not depend on the name, since two names might get one colour."""
    return PALETTE[index % len(PALETTE)]


def colour_of(name: str) -> tuple[int, int, int]:
    """Return a structure's red, green and blue, up to 255. The colour is vivid and light enough for a grey scan.

    It depends on the name alone, so it is the same in every model, scan and format.
    """
    hue, saturation, value = (byte / 255 for byte in hashlib.sha256(name_key(name).encode()).digest()[:3])
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.5 + 0.45 * saturation, 0.7 + 0.3 * value)
    return round(255 * red), round(255 * green), round(255 * blue)

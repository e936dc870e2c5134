"""Structures' colours: by name in files, and by place in a picture's legend."""

import colorsys
import hashlib

from graftseg.labels.names import name_key

PALETTE = (
    *("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#cc79a7", "#0072b2", "#d55e00"),
    *("#9933ff", "#bbee99", "#00ffdd", "#dd0044", "#9977ff", "#ccaa55", "#99ff77"),
)
"""Okabe and Ito's seven, then seven that lie as far from all others, also for protans, deutans and tritans."""


def legend_colour(place: int) -> str:
    """For structures that are seen together. Names cannot choose these, since two might fall on one."""
    return PALETTE[place % len(PALETTE)]


def colour_of(name: str) -> tuple[int, int, int]:
    """Red, green and blue up to 255: any hue, but vivid and light enough to stand out on a grey scan.

    It follows from the name alone, so it is the same in every model, scan and format.
    """
    hue, saturation, value = (byte / 255 for byte in hashlib.sha256(name_key(name).encode()).digest()[:3])
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.5 + 0.45 * saturation, 0.7 + 0.3 * value)
    return round(255 * red), round(255 * green), round(255 * blue)

"""A structure's colour. It follows from the name alone, so it is the same in every model, scan and format."""

import colorsys
import hashlib

from graftseg.datasets import name_key


def colour_of(name: str) -> tuple[int, int, int]:
    """Red, green and blue up to 255: any hue, but vivid and light enough to stand out on a grey scan."""
    hue, saturation, value = (byte / 255 for byte in hashlib.sha256(name_key(name).encode()).digest()[:3])
    red, green, blue = colorsys.hsv_to_rgb(hue, 0.5 + 0.45 * saturation, 0.7 + 0.3 * value)
    return round(255 * red), round(255 * green), round(255 * blue)

"""Writing a name on a picture, in whichever script it has."""

import contextlib
import functools
import unicodedata

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's own font has little more than English. These come with Linux, macOS and Windows, and it finds them by name.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf"),
    *("wqy-microhei.ttc", "Arial Unicode.ttf", "segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
_NO_CHARACTER = "\U0010ffff"
_LONGEST = 60


def lettered(text: str, size_px: int) -> tuple[str, Font]:
    """One short line and a font that has all its letters. Where this machine has none, they become escapes."""
    text = "".join(each if each.isprintable() else " " for each in unicodedata.normalize("NFC", text))
    if text.isascii():
        return _shortened(text), plain_font(size_px)
    scripts = sorted({unicodedata.name(each, "?").split()[0].title() for each in text if each.isalpha()})
    for name in (*_SYSTEM_FONTS, *(f"NotoSans{script}-Regular.ttf" for script in scripts)):
        if (font := _system_font(name, size_px)) and all(_has(font, each) for each in set(text) - {" "}):
            return _shortened(text), font
    return lettered(text.encode("ascii", "backslashreplace").decode(), size_px)


@functools.cache
def plain_font(size_px: int) -> Font:
    return ImageFont.load_default(size_px)


@functools.cache
def _system_font(name: str, size_px: int) -> Font | None:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name, size_px)
    return None


def _has(font: Font, character: str) -> bool:
    """A font draws one and the same box for everything that it lacks."""
    return bytes(font.getmask(character)) != bytes(font.getmask(_NO_CHARACTER))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST else text[: _LONGEST - 3] + "..."

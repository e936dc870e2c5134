"""Finding a font for a structure's name, in whichever script it is written."""

import contextlib
import functools
import unicodedata

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's own font covers little more than English. These come with Linux, macOS or Windows, and are found by name.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "DroidSansFallbackFull.ttf"),
    *("wqy-microhei.ttc", "Arial Unicode.ttf", "segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),
)
_NO_CHARACTER = "\U0010ffff"
_MAX_CHARACTERS = 60


def text_and_font(text: str, size_px: int) -> tuple[str, Font]:
    """Return the text as one short line, with a font that covers it. Without such a font, letters become escapes."""
    text = "".join(each if each.isprintable() else " " for each in unicodedata.normalize("NFC", text))
    if text.isascii():
        return _shortened(text), default_font(size_px)
    scripts = sorted({unicodedata.name(each, "?").split()[0].title() for each in text if each.isalpha()})
    for name in (*_SYSTEM_FONTS, *(f"NotoSans{script}-Regular.ttf" for script in scripts)):
        if (font := _system_font(name, size_px)) and all(_has_glyph(font, each) for each in set(text) - {" "}):
            return _shortened(text), font
    return text_and_font(text.encode("ascii", "backslashreplace").decode(), size_px)


@functools.cache
def default_font(size_px: int) -> Font:
    return ImageFont.load_default(size_px)


@functools.cache
def _system_font(name: str, size_px: int) -> Font | None:
    with contextlib.suppress(OSError):
        return ImageFont.truetype(name, size_px)
    return None


def _has_glyph(font: Font, character: str) -> bool:
    """Compare the character with the placeholder box that a font renders for every glyph that it lacks."""
    return bytes(font.getmask(character)) != bytes(font.getmask(_NO_CHARACTER))


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."

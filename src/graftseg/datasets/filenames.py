"""Interpret the names of files and folders: whether they are images or masks, and of which case and channel."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from graftseg.labels.names import name_key

IMAGE_WORDS = ("image", "img", "imaging", "scan", "volume")
MODALITY_WORDS = ("ct", "mr", "mri", "pet", "dicom", "dcm")
MASK_WORDS = ("mask", "label", "seg", "segmentation", "gt", "groundtruth", "annotation")
PREDICTION_WORDS = ("pred", "prediction")

_CHANNEL = re.compile(r"(.+)_(\d{4})")


def file_key(name: str) -> str:
    """Return the form in which file names are compared: without case, and with accents composed as on Linux."""
    return unicodedata.normalize("NFC", name).casefold()


def is_word(name: str, words: Collection[str]) -> bool:
    """Return whether a name is just one of these words, also in the plural or with nnU-Net's `Tr` or `Ts`."""
    return re.fullmatch(rf"({'|'.join(words)})s?(tr|ts)?", name_key(name)) is not None


def is_plain_image(stem: str) -> bool:
    """Return whether a stem says only that the file is an image, as `ct` and `imaging` do."""
    return is_word(stem, IMAGE_WORDS + MODALITY_WORDS)


def without_word(stem: str, words: Collection[str]) -> str:
    """Remove a word that marks a file's role from its stem: `a_mask`, `mask-a` and `mask07` give `a`, `a` and `07`."""
    word = f"(?:{'|'.join(words)})s?"
    marker = rf"(?<=.)[\s._-]+{word}$|(?<=\d){word}$|^{word}(?:[\s._-]+(?=.)|(?=\d))"
    return re.sub(marker, "", stem, flags=re.IGNORECASE)


def distinct_tails(paths: Sequence[Sequence[str]]) -> list[str]:
    """Join the last parts of each path, using the fewest parts that tell all the different paths apart."""
    keys = [tuple(map(file_key, path)) for path in paths]
    depths = range(1, max(map(len, keys)) + 1)
    depth = next(depth for depth in depths if len({key[-depth:] for key in keys}) == len(set(keys)))
    return ["_".join(path[-depth:]) for path in paths]


def channel_of(stem: str) -> tuple[str, int] | None:
    """Return the case and channel that a stem such as `case_0001` stands for in nnU-Net's naming, if any."""
    match = _CHANNEL.fullmatch(stem)
    return (match[1], int(match[2])) if match else None

"""The JSON file beside an ONNX graph. It describes the steps before and after the graph, with the expert's numbers.

Other programs read its keys, so those keep their released names.
"""

import json
from itertools import compress
from pathlib import Path
from typing import Any

from graftseg.labels.hierarchy import ancestors, nearest_among, within
from graftseg.networks.segmenter import SHARED_SLICES
from graftseg.postprocessing.cleanup import known_single
from graftseg.postprocessing.thresholding import Thresholding
from graftseg.store.records import Expert

FORMAT = 1
WEIGHTS_KEY = "weights_sha256"
"""The key that says which expert the JSON file and the graph belong to."""

_IMAGE_2D = {
    "read": "Take the 2D image as float32 (channels, 1, rows, columns), upright as it is displayed, in RGB order. "
    "It is one slice. Repeat grey, or average the colours, to get one channel for each of `windows`. Cut off any "
    "black or white padding that the training images did not have, and pad the result back at the end.",
    "size": "Multiply rows and columns by `side_px` / sqrt(rows * columns), and round each to the nearest multiple of "
    "16, at least 16. That is the working size.",
}
_VOLUME = {
    "read": "Take the scan as float32 (channels, Z, Y, X), in Hounsfield units if it is CT. Permute and flip its axes, "
    "with no resampling, so that Z runs to superior, Y to posterior and X to the patient's left. Cut it into slices "
    "across `slice_axis` (0 is Z), keeping the other axes in order. If that is null, take the first axis of length 1, "
    "or else the one whose spacing is at least twice both others, or else Z. The gap is the spacing along it.",
    "size": "Multiply a slice's rows and columns by their spacing / `pixel_mm`, and round each to the nearest multiple "
    "of 16, at least 16. That is the working size.",
}
_OWN_WINDOW = (
    "Where a channel's entry in `windows` is null, measure one over the whole scan: for each channel of a volume, "
    "and for all the colours of a 2D image together. Leave out the values that equal the lowest, and take the "
    "percentiles 0.5 and 99.5 of the rest as p and q. Then low = max(lowest, 2 * p - q) and high = highest; centre and "
    "spread are the mean and standard deviation of the rest, clipped to p..q."
)
_NORMALISE = (
    "Clip each channel to its window's low..high. Resize every slice to the working size, bilinear with "
    "antialiasing, as Pillow's BILINEAR does. Then x becomes 3 * asinh((x - centre) / (3 * spread))."
)
_RUN = (
    "The planes for slice i are, channel by channel, the slices i + round(mm / gap) for each mm in `context_mm`, with "
    "the first or last slice for those beyond the ends. Give the graph `images`, and `box` = [0, 0, 1, 1]. "
    "It cuts large images into tiles itself."
)
_ROI = (
    "Find the region of interest with a coarse pass. Run only the slices n // 2, n // 2 + n and so on, where "
    "n = round(`locating.gap_mm` / gap), at least 1 and at most their count. Run them one by one, with their sides "
    "times `locating.zoom`, to the nearest multiple of 16. Resize them, and their logits back, as in the step "
    "`resize`. Apply the steps `label` and `clean` to those, at the working size. If a structure in `locating.frame` "
    "was not found, go on with whole slices. Otherwise take the bounding box of those structures' `members` and of all "
    "heads that are a `single_piece`. {} To widen rows or columns, add {}, raise that to `locating.window_px`, round "
    "up to a multiple of 16, and centre it, moved or cut to stay within the slice. From here on, give the graph only "
    "that crop, with its `box`. The probabilities outside it are 0."
)
_FIXED = "Widen its rows and columns, and use them for every slice."
_FOLLOWING = (
    "Only the slices less than 2 * n from those in the box are segmented. For slice i, take number i // n of the "
    "coarse pass, or the nearest within the box, and widen the rows and columns of all labels in it and its two "
    "neighbours, or those of the box if there are none."
)
_ORGAN_MEDIAN = (
    "If the coarse pass found the organ `levelled_by`, subtract from each channel of the working slices its median "
    "within that organ's `members`."
)
_SLIDING_WINDOW = (
    "Run every k-th slice and the last, where k = max(1, floor(`step_mm` / gap)). Smooth their probabilities along the "
    "scan with a Gaussian of sigma = `smoothing_mm` / (k * gap), reaching floor(2 * sigma) to each side, with the "
    "weights that fall inside summing to 1. Interpolate linearly for the slices between."
)
_SHARE = (
    "The graph takes a batch for neighbouring slices, and shares work among them. If k * gap is at most `sharing_mm`, "
    f"cut each run of slices with the same crop into batches of {SHARED_SLICES}, from its start. "
    "Otherwise run them one by one."
)
_RESIZE = "Resize the probabilities to the slice's own size, bilinear between pixel centres, not antialiased."
_LABEL = (
    "A pixel is background unless its highest probability, or the sum of those of the `outermost` heads, is above "
    "`threshold`. It then goes to the head with the highest score: its probability, plus its `rank` if that "
    "probability is above `threshold`."
)
_CLEAN = (
    "For each head that is a `single_piece`, deepest in `inside` first, find the connected components of its `members` "
    "in the whole scan; corners connect. A component under {} of the size of the largest goes to the first head in "
    "`inside`, or else to the background. Where the head is not `known_single`, a component stays if its probability "
    "anywhere is above {}, since it could be a second lesion."
)
_CHECKS = (
    "These steps are for a scan of the expert's kind, oriented as its header says, that holds all of the organs. "
    "`predict` checks that, and the graph cannot: in a part of a scan, it may find organs that lie outside."
)
_WRITE = "Replace each head by its `label`, and turn the axes back to the input's."


_NUMBERS = (
    *("windows", "slice_axis", "pixel_mm", "side_px", "context_mm"),
    *("step_mm", "smoothing_mm", "threshold", "levelled_by", "sharing_mm"),
)


def steps(expert: Expert) -> dict[str, Any]:
    """Return the file's content, as values that JSON can hold. It lists the steps that this expert needs, in order."""
    plan, names = expert.plan, expert.head_names
    preprocessing, inference, postprocessing = plan.preprocessing, plan.inference, plan.postprocessing
    single = [head.single_component for head in expert.heads]
    roi = inference.roi if inference.roi and (inference.roi.frame or all(single)) else None
    described = {
        **(_IMAGE_2D if preprocessing.is_2d else _VOLUME),
        "window": None in preprocessing.windows and _OWN_WINDOW,
        "normalise": _NORMALISE,
        "run": _RUN,
        "locate": roi and _ROI.format(_FOLLOWING if roi.follows else _FIXED, 2 * roi.margin_px),
        "level": roi and inference.normalising_organ and _ORGAN_MEDIAN,
        "sweep": not preprocessing.is_2d and _SLIDING_WINDOW,
        "share": inference.sharing_mm and _SHARE,
        "resize": _RESIZE,
        "label": _LABEL,
        "clean": postprocessing.cleanup
        and any(single)
        and _CLEAN.format(postprocessing.least_component_share, postprocessing.second_lesion_probability),
        "write": _WRITE,
    }
    stored = plan.model_dump(mode="json")["view"]
    return {
        "format": FORMAT,
        WEIGHTS_KEY: expert.weights.sha256,
        "limits": _CHECKS,
        "inputs": {
            "images": f"float32 (batch, {preprocessing.planes}, height, width); sides are multiples of 16",
            "box": "float32 (4): the images' top, left, bottom and right, as shares of the whole slice",
        },
        "outputs": {"chances": f"float32 (batch, {len(names)}, height, width): probabilities, in the order of `heads`"},
        "steps": {name: text for name, text in described.items() if text},
        **{key: stored[key] for key in _NUMBERS},
        "locating": roi and roi.model_dump(mode="json") | {"frame": list(roi.frame or names)},
        "heads": _heads(expert),
    }


def described_weights(path: Path) -> object:
    """Return the checksum of the weights that a JSON file describes, or None for any other file."""
    try:
        return json.loads(path.read_bytes())[WEIGHTS_KEY]
    except ValueError, KeyError, TypeError, RecursionError:
        return None


def _heads(expert: Expert) -> list[dict[str, Any]]:
    """Describe each output channel.

    `members` are a head and those inside it. An auxiliary label is not in the mask, so it has the label of the
    structure around it.
    """
    names, parents = expert.head_names, expert.parents
    values = {structure.name: structure.value for structure in expert.structures}
    thresholding = Thresholding.of(expert.heads, parents, expert.plan.postprocessing.threshold)
    return [
        {
            "name": head.name,
            "label": values.get(nearest_among(head.name, values, parents) or "", 0),
            "rank": rank,
            "outermost": is_outermost,
            "single_piece": head.single_component,
            "known_single": head.name in known_single(expert.heads, parents),
            "inside": [outer for outer in ancestors(head.name, parents) if outer in names],
            "members": list(compress(names, within(head.name, names, parents))),
        }
        for head, rank, is_outermost in zip(expert.heads, thresholding.ranks, thresholding.outermost, strict=True)
    ]

"""`tiled_logits` in ONNX's own operators. An export from torch would unroll its loops for one size of image."""

# ONNX Script compiles these functions from their source, and its tensor types declare no arithmetic.
# mypy: ignore-errors

from onnxscript import FLOAT, INT64, script
from onnxscript import opset18 as op
from onnxscript.values import Opset

from graftseg.inference.tiling import MARGIN_TOKENS, TILE_TOKENS
from graftseg.networks.contract import STRIDE

OWN = Opset("graftseg", 1)
"""The domain of these functions, and of the network, `tile`, which they call."""

_STEP = TILE_TOKENS - 2 * MARGIN_TOKENS


@script(OWN, default_opset=op)
def tile_count(length: INT64) -> INT64:
    return op.Where(length <= TILE_TOKENS, op.Constant(value_ints=[1]), (length + _STEP - 1) / _STEP)


@script(OWN, default_opset=op)
def span(length: INT64, index: INT64) -> tuple[INT64, INT64, INT64, INT64]:
    """Return where a tile starts and stops, and where the part that is kept starts and stops within it."""
    count = tile_count(length)
    start = length * index / count
    stop = length * (index + 1) / count
    first = op.Max(start - MARGIN_TOKENS, 0)
    return first, op.Min(stop + MARGIN_TOKENS, length), start - first, stop - first


@script(OWN, default_opset=op)
def tiled(images: FLOAT, coordinates: FLOAT) -> FLOAT:
    rows = op.Shape(coordinates, start=0, end=1)
    columns = op.Shape(coordinates, start=1, end=2)
    strips = op.SequenceEmpty()
    for row in range(op.Squeeze(tile_count(rows))):
        top, bottom, kept_top, kept_bottom = span(rows, row)
        tiles = op.SequenceEmpty()
        for column in range(op.Squeeze(tile_count(columns))):
            left, right, kept_left, kept_right = span(columns, column)
            starts = op.Concat(top, left, axis=0)
            stops = op.Concat(bottom, right, axis=0)
            window = op.Slice(images, starts * STRIDE, stops * STRIDE, [2, 3])
            logits = OWN.tile(window, op.Slice(coordinates, starts, stops, [0, 1]))
            kept_starts = op.Concat(kept_top, kept_left, axis=0)
            kept_stops = op.Concat(kept_bottom, kept_right, axis=0)
            tiles = op.SequenceInsert(tiles, op.Slice(logits, kept_starts * STRIDE, kept_stops * STRIDE, [2, 3]))
        strips = op.SequenceInsert(strips, op.ConcatFromSequence(tiles, axis=3))
    return op.ConcatFromSequence(strips, axis=2)

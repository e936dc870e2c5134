"""`segment` is all that another program needs: it follows the steps in the JSON file, with no graftseg and no torch."""

import json
import os
from itertools import groupby
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, special

from graftseg import GraftsegError, Model
from graftseg.inference.test_time_augmentation import tta_transforms
from graftseg.metrics import dice
from graftseg.sharing.validation import cpu_cache
from graftseg.store.folder import Snapshot

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

FIXTURES = Path(__file__).parents[1] / "fixtures"


def segment(graph, scan):
    """The label map of a 2D image or a NIfTI volume of one channel, shaped as the file has it."""
    plan, options = json.loads(Path(f"{graph}.json").read_text()), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph, options)
    if plan["pixel_mm"] is None:
        pixels = np.moveaxis(np.asarray(Image.open(scan).convert("RGB"), np.float32), 2, 0)[:, None]
        pixels = pixels if len(plan["windows"]) == 3 else pixels.mean(0, keepdims=True)
        size = np.multiply(pixels.shape[2:], plan["side_px"] / np.sqrt(pixels[0].size))
        return _labels(session, plan, pixels, size, 1)[0]
    image = nib.load(scan)
    own, inside = nib.io_orientation(image.affine), nib.orientations.axcodes2ornt("SPL")
    image = image.as_reoriented(nib.orientations.ornt_transform(own, inside))
    spacing, axis = list(nib.affines.voxel_sizes(image.affine)), plan["slice_axis"]
    if axis is None:
        axis = int(np.argmax(spacing)) if max(spacing) >= 2 * sorted(spacing)[1] else 0
    gap, pixels = spacing.pop(axis), np.moveaxis(image.get_fdata(dtype=np.float32), axis, 0)[None]
    labels = _labels(session, plan, pixels, np.multiply(pixels.shape[2:], spacing) / plan["pixel_mm"], gap)
    return nib.apply_orientation(np.moveaxis(labels, 0, axis), nib.orientations.ornt_transform(inside, own))


def _labels(session, plan, pixels, size, gap):
    height, width = (max(1, round(side / 16)) * 16 for side in size)
    slices, count = _normalised(pixels, plan["windows"][0] or _own_window(pixels), (width, height)), pixels.shape[1]

    def run(indices, crop=(0, 0, height, width), zoom=1):
        top, left, bottom, right = crop
        context = np.clip(np.add.outer(indices, [round(mm / gap) for mm in plan["context_mm"]]), 0, count - 1)
        size = bottom - top, right - left
        images = slices[:, context, top:bottom, left:right].swapaxes(0, 1).reshape(len(indices), -1, *size)
        images = _resized(images, [max(1, round(side * zoom / 16)) * 16 for side in size])
        box = np.divide(crop, (height, width, height, width), dtype=np.float32)
        probabilities = session.run(None, {"images": images, "box": box})[0]
        probabilities = special.expit(_resized(special.logit(probabilities.clip(1e-30, 1 - 1e-7)), size))
        return np.pad(probabilities, ((0, 0), (0, 0), (top, height - bottom), (left, width - right)))

    crops = dict.fromkeys(range(count), (0, 0, height, width))
    if plan["locating"]:
        n = min(max(round(plan["locating"]["gap_mm"] / gap), 1), count)
        coarse = (run([index], zoom=plan["locating"]["zoom"])[0] for index in range(n // 2, count, n))
        first = _cleaned(np.stack([_heads(probabilities, plan) for probabilities in coarse]), plan)
        crops = _region_of_interest(first, n, count, plan) or crops
        if plan["levelled_by"] and (organ := _members(first, [plan["levelled_by"]], plan)).any():
            slices -= np.median(slices[:, n // 2 :: n][:, organ], 1)[:, None, None, None]

    k = max(1, int(plan["step_mm"] / gap))
    seen, sigma = sorted({*list(crops)[::k], max(crops)}), plan["smoothing_mm"] / (k * gap)
    size = 5 if k * gap <= plan["sharing_mm"] else 1
    runs = [(list(alike), crop) for crop, alike in groupby(seen, lambda index: tuple(crops[index]))]
    probabilities = np.concatenate(
        [run(own[i : i + size], crop) for own, crop in runs for i in range(0, len(own), size)]
    )
    if reach := int(2 * sigma):
        apart = np.subtract.outer(range(len(seen)), range(len(seen)))
        weights = np.exp(-0.5 * (apart / sigma) ** 2, dtype=np.float32) * (abs(apart) <= reach)
        probabilities = np.tensordot(weights / weights.sum(1, keepdims=True), probabilities, 1)
    heads = np.zeros(pixels.shape[1:], np.uint16)
    for index in crops:
        lower, share = divmod(float(np.interp(index, seen, range(len(seen)))), 1)
        between = (1 - share) * probabilities[int(lower)] + share * probabilities[min(int(lower) + 1, len(seen) - 1)]
        heads[index] = _heads(_resized(between, heads.shape[1:]), plan)
    return np.array([0, *(head["label"] for head in plan["heads"])])[_cleaned(heads, plan)]


def _resized(maps, size):
    zoom = np.divide(size, maps.shape[-2:])
    flat = maps.reshape(-1, *maps.shape[-2:])
    resized = [ndimage.zoom(each, zoom, order=1, mode="nearest", grid_mode=True) for each in flat]
    return np.reshape(resized, (*maps.shape[:-2], *size))


def _own_window(values):
    rest = values[values > values.min()]
    p, q = np.percentile(rest, [0.5, 99.5])
    rest = rest.clip(p, q)
    return {"low": max(values.min(), 2 * p - q), "high": values.max(), "centre": rest.mean(), "spread": rest.std()}


def _normalised(pixels, window, size):
    clipped = pixels.clip(window["low"], window["high"]).astype(np.float32)
    resized = np.array(
        [[Image.fromarray(each).resize(size, Image.BILINEAR) for each in channel] for channel in clipped]
    )
    return (3 * np.arcsinh((resized - window["centre"]) / (3 * window["spread"]))).astype(np.float32)


def _heads(probabilities, plan):
    """0, or 1 + the index of the head that wins."""
    ranks, outermost = (np.array([head[key] for head in plan["heads"]]) for key in ("rank", "outermost"))
    scores = probabilities + ranks[:, None, None] * (probabilities > plan["threshold"])
    return (scores.argmax(0) + 1) * (
        np.maximum(probabilities.max(0), probabilities[outermost].sum(0)) > plan["threshold"]
    )


def _members(heads, names, plan):
    members = {member for head in plan["heads"] if head["name"] in names for member in head["members"]}
    return np.array([False, *(head["name"] in members for head in plan["heads"])])[heads]


def _cleaned(heads, plan):
    indices = {head["name"]: index for index, head in enumerate(plan["heads"], 1)}
    for head in sorted((h for h in plan["heads"] if h["single_piece"]), key=lambda head: -len(head["inside"])):
        components, _ = ndimage.label(_members(heads, [head["name"]], plan), np.ones((3, 3, 3)))
        sizes = np.bincount(components.ravel())[1:]
        false_positives = np.append(False, sizes < sizes.max(initial=0) / 2)[components]
        heads[false_positives] = indices[head["inside"][0]] if head["inside"] else 0
    return heads


def _region_of_interest(first, n, count, plan):
    roi = plan["locating"]
    if not all(_members(first, [name], plan).any() for name in roi["frame"]):
        return None
    whole = np.array([False, *(head["single_piece"] for head in plan["heads"])])[first]
    box = ndimage.find_objects((_members(first, roi["frame"], plan) | whole).astype(np.uint8))[0]

    def widened(spans):
        ends = []
        for span, limit in zip(spans[1:], first.shape[1:], strict=True):
            side = min(-(-max(span.stop - span.start + 32, roi["window_px"]) // 16) * 16, limit)
            start = min(max((span.start + span.stop - side) // 2, 0), limit - side)
            ends.append((start, start + side))
        return np.ravel(ends, "F")

    if not roi["follows"]:
        return dict.fromkeys(range(count), widened(box))
    crops, low, high = {}, box[0].start, box[0].stop - 1
    for index in range(max(n // 2 + (low - 2) * n + 1, 0), min(n // 2 + (high + 2) * n, count)):
        nearest = min(max(index // n, low), high)
        near = ndimage.find_objects((first[max(nearest - 1, 0) : nearest + 2] > 0).astype(np.uint8))
        crops[index] = widened(near[0] if near else box)
    return crops


def _assert_same_mask(folder, expert, scan, onnx_file):
    ours, theirs = Model(folder, device="cpu").predict(scan, expert=expert), segment(onnx_file(folder, expert), scan)
    for value in ours.labels:
        assert (ours.mask == value).any() and dice(theirs == value, ours.mask == value) >= 99


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # the masks are too small to bear bf16's rounding


def test_onnx_runtime_alone_gives_a_default_experts_mask(heart_model, heart_scan, onnx_file):
    _assert_same_mask(heart_model.folder, "heart", heart_scan, onnx_file)
    assert b"graftseg/" not in onnx_file(heart_model.folder, "heart").read_bytes()  # no path of this machine


@pytest.mark.parametrize(
    ("number", "expert", "scan"),
    [
        pytest.param(1, "mole", "mole.png", id="a mirrored 2D image"),
        pytest.param(2, "liver", "liver.nii.gz", id="a smoothed volume"),
        pytest.param(2, "tumour", "liver.nii.gz", id="stacked, with an auxiliary label and a region of interest"),
        pytest.param(3, "mole", "mole.jpg", id="the paper's cycle"),
        pytest.param(4, "liver", "liver.nii.gz", id="a coarse pass, and a shared backbone"),
    ],
)
def test_onnx_runtime_alone_gives_our_mask(number, expert, scan, onnx_file):
    fixture = FIXTURES / f"format-{number}"
    _assert_same_mask(fixture / "model", expert, fixture / "scans" / scan, onnx_file)


def test_onnx_runtime_alone_gives_our_mask_of_slices_that_need_tiles(onnx_file, tmp_path):
    fixture = FIXTURES / "format-4"
    liver, pixel_mm = (
        nib.load(fixture / "scans/liver.nii.gz"),
        Snapshot.open(fixture / "model").experts[0].plan.preprocessing.pixel_mm,
    )
    copies = int(448 * pixel_mm / (liver.shape[0] * liver.header.get_zooms()[0])) + 1
    nib.save(nib.Nifti1Image(np.tile(liver.get_fdata(), (copies, 1, 1)), liver.affine), tmp_path / "wide.nii")
    _assert_same_mask(fixture / "model", "liver", tmp_path / "wide.nii", onnx_file)


@pytest.fixture(scope="module")
def mirrored(onnx_file):
    """A mirroring expert's graph, its own network, and its plan."""
    model = Snapshot.open(FIXTURES / "format-1/model")
    with cpu_cache(model) as cache:
        network = cache.network(expert := model.expert("mole"))
    return onnxruntime.InferenceSession(onnx_file(model.folder, "mole")), network, expert.plan


def test_the_graph_takes_any_batch_and_size(mirrored):
    session, box = mirrored[0], np.float32([0, 0, 1, 1])
    images = np.random.default_rng(0).normal(size=(3, 3, 16, 80)).astype(np.float32)
    together, alone = (session.run(None, {"images": each, "box": box})[0] for each in (images, images[2:]))
    assert together.shape == (3, 1, 16, 80) and np.allclose(together[2:], alone, atol=1e-5)


@pytest.mark.parametrize("tokens", [(28, 2), (29, 2), (2, 49), (31, 33)])
def test_the_graph_cuts_a_large_slice_into_the_tiles_that_we_do(tokens, mirrored):
    session, network, plan = mirrored
    height, width = (16 * count for count in tokens)
    images = np.random.default_rng(0).normal(size=(1, 3, height, width)).astype(np.float32)
    window, whole = (slice(16, 16 + height), slice(0, width)), (height + 48, width + 16)
    with torch.no_grad():
        logits = [each.logits(network, torch.from_numpy(images), window, whole) for each in tta_transforms(plan)]
    box = np.divide((16, 0, 16 + height, width), (*whole, *whole), dtype=np.float32)
    theirs = session.run(None, {"images": images, "box": box})[0]
    assert np.allclose(special.logit(theirs), torch.stack(logits).mean(0), atol=1e-3)


def test_what_cannot_be_exported_is_refused_with_the_reason(tmp_path, monkeypatch):
    model = Model(FIXTURES / "format-2/model")
    with pytest.raises(GraftsegError, match=r"'left' cannot be exported to ONNX.*a gate"):
        model.export("left", tmp_path / "a.onnx", format="onnx")
    monkeypatch.setattr("graftseg.sharing.onnx.graph.find_spec", lambda _: None)
    with pytest.raises(GraftsegError, match="pip install onnxscript"):
        model.export("liver", tmp_path / "a.onnx", format="onnx")
    assert not list(tmp_path.iterdir())

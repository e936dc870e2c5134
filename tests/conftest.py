import hashlib
import os
import shutil

import pytest

from graftseg import Model
from graftseg.demo.phantoms import write_hearts, write_moles
from graftseg.routing import calibration


def pytest_configure():
    """Workers that run side by side get a core each. Two threads apiece would only wait for one another."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(worker.removeprefix("gw")) % len(cores)]})


@pytest.fixture(scope="session", autouse=True)
def _encode_each_training_scan_once():
    """Most tests learn from the same few scans, whose router features would take most of a short run each time."""
    encode, known = calibration.encode, {}

    def remembered(images, encoder, *options):
        content = (
            each.cpu().numpy().tobytes() for each in (images, encoder.patch_weight, encoder.blocks[-1].ffn_out.bias)
        )
        key = hashlib.sha256(b"".join(content)).digest(), images.shape, encoder.patch_weight.device, options
        if key not in known:
            known[key] = encode(images, encoder, *options)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "encode", remembered)
        yield


@pytest.fixture(scope="session")
def hearts(tmp_path_factory):
    return write_hearts(tmp_path_factory.mktemp("hearts"), 10, seed=1, side=64, slices=3)


@pytest.fixture(scope="session")
def new_hearts(tmp_path_factory):
    return write_hearts(tmp_path_factory.mktemp("new_hearts"), 3, seed=2, side=64, slices=3)


@pytest.fixture(scope="session")
def cts(tmp_path_factory):
    return write_hearts(tmp_path_factory.mktemp("cts"), 6, seed=5, side=64, slices=3, ct=True)


@pytest.fixture(scope="session")
def moles(tmp_path_factory):
    return write_moles(tmp_path_factory.mktemp("moles"), 12, seed=3, side=64)


@pytest.fixture(scope="session")
def new_moles(tmp_path_factory):
    return write_moles(tmp_path_factory.mktemp("new_moles"), 3, seed=4, side=64)


@pytest.fixture(scope="session")
def heart_scan(new_hearts):
    return new_hearts / "imagesTr" / "heart_200_0000.nii.gz"


@pytest.fixture(scope="session")
def heart_model(tmp_path_factory, hearts):
    """Shared by all tests, so only to be read."""
    model = Model(tmp_path_factory.mktemp("models") / "heart", quiet=True)
    model.learn(hearts, name="heart", steps=80)
    return model


@pytest.fixture(scope="session")
def clinic(tmp_path_factory, heart_model, moles):
    """Hearts, then moles. Only to be read."""
    model = Model(shutil.copytree(heart_model.folder, tmp_path_factory.mktemp("models") / "clinic"), quiet=True)
    model.learn(moles, name="mole", steps=60)
    return model


@pytest.fixture
def model(tmp_path, heart_model):
    """A copy of the heart model, for a test to change."""
    return Model(shutil.copytree(heart_model.folder, tmp_path / "model"), quiet=True)


@pytest.fixture
def contents():
    return lambda folder: {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}

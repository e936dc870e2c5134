from functools import cache

import pytest

from graftseg import Model


@pytest.fixture(scope="session")
def onnx_file(tmp_path_factory):
    """Export each expert to ONNX only once, since that takes seconds. The files are only to be read."""

    @cache
    def export(folder, expert):
        path = tmp_path_factory.mktemp("onnx") / "a.onnx"
        Model(folder).export(expert, path, format="onnx")
        return path

    return export

import os

import pytest
import torch

from graftseg.runtime import devices
from graftseg.runtime.devices import Compute


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_processor_gets_bf16_only_if_it_has_the_instructions(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert Compute.choose("cpu").dtype == dtype


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("300000 100000", 3), ("50000 100000", 1)])
def test_every_allowed_core_is_used_and_no_more(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(devices, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert Compute.choose("cpu").threads == cores

"""Where the work runs, and at what precision."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from graftseg.runtime.errors import GraftsegError
from graftseg.runtime.processes import SINGLE_PROCESS, ProcessGroup

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_LOCK = threading.Lock()
_OWN_THREADS: list[int] = []  # one entry for each call in progress


@dataclass(frozen=True)
class Compute:
    """The device, the precision and the threads that one process computes with."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    processes: ProcessGroup = SINGLE_PROCESS

    @classmethod
    def choose(
        cls, device: str | None = None, threads: int | None = None, processes: ProcessGroup = SINGLE_PROCESS
    ) -> Compute:
        """Choose CUDA if there is a GPU, and bf16 if the hardware has instructions for it.

        Processes that share a machine get one GPU each, and equal shares of its cores.
        """
        if threads is not None and threads < 1:
            raise GraftsegError(f"--threads is {threads}. Give 1 or more.")
        chosen = _device(device)
        if chosen.type == "cuda" and processes.size > 1:
            if chosen.index is not None:
                raise GraftsegError("Under torchrun each process takes a GPU. Choose them with CUDA_VISIBLE_DEVICES.")
            chosen = _device(f"cuda:{processes.local_rank}")
            torch.cuda.set_device(chosen)
        processes.connect(chosen.type == "cuda")
        if chosen.type == "cuda":
            bf16 = torch.cuda.get_device_capability(chosen)[0] >= 8
        else:
            bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        threads = threads or max(allowed_cores() // processes.local_size, 1)
        return cls(chosen, torch.bfloat16 if bf16 else torch.float32, threads, processes)

    @property
    def gpu_bytes(self) -> int:
        """The GPU's memory, or 0 on a CPU."""
        return int(torch.cuda.get_device_properties(self.device).total_memory) if self.device.type == "cuda" else 0

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Apply the thread count to the calling thread, and restore the program's own count afterwards.

        A new thread inherits whichever count was set last, so calls that overlap all restore the first one's.
        """
        with _LOCK:
            own = torch.get_num_threads()
            _OWN_THREADS.append(_OWN_THREADS[0] if _OWN_THREADS else own)
            torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            with _LOCK:
                torch.set_num_threads(_OWN_THREADS.pop())

    def __str__(self) -> str:
        where = f"{self.threads} CPU threads" if self.device.type == "cpu" else str(self.device)
        prefix = f"{self.processes.size} processes, each with " if self.processes.size > 1 else ""
        return f"{prefix}{where}, {str(self.dtype).removeprefix('torch.')}"


def allowed_cores() -> int:
    """Count the cores that this process may use. A container's quota counts, since more threads would only wait."""
    cores = os.process_cpu_count() or 1
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


def _device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", *(["cuda"] if cards else []), *cards]
    if name not in choices:
        raise GraftsegError(f"There is no device '{name}' here. Choose from: {', '.join(choices)}.")
    return torch.device(name)

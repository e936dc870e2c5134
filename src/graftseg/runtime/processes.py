"""The process group that `torchrun` starts for one command. A command on its own is a group of one."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from graftseg.runtime.errors import GraftsegError

_TIMEOUT = timedelta(days=7)  # the others wait while rank 0 reads the data, and torchrun ends all if one dies


@dataclass(frozen=True)
class ProcessGroup:
    """`local_size` of its `size` processes share this machine, where this one is number `local_rank`."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def launched(cls) -> ProcessGroup:
        """Read the group from the environment variables that `torchrun` sets."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def connect(self, has_gpu: bool) -> None:
        from torch import distributed

        if self.size > 1 and not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=_TIMEOUT)
            atexit.register(distributed.destroy_process_group)

    def broadcast[Value](self, value: Value) -> Value:
        """Send a value from rank 0 to all other processes, which call `receive`."""
        if self.size > 1:
            from torch import distributed

            distributed.broadcast_object_list([value])
        return value

    def receive(self) -> Any:
        """Return what rank 0 broadcasts next. If it has failed instead, raise its error."""
        from torch import distributed

        box = [None]
        distributed.broadcast_object_list(box)
        if isinstance(box[0], GraftsegError):
            raise box[0]
        return box[0]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return each process's value, by rank. No process goes on before all have come this far."""
        values = [value] * self.size
        if self.size > 1:
            from torch import distributed

            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Wrap the work of rank 0 while the others wait in `receive`, so that its failure becomes theirs."""
        try:
            yield
        except GraftsegError as error:
            self.broadcast(error)
            raise


SINGLE_PROCESS = ProcessGroup()

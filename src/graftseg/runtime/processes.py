"""The processes that `torchrun` starts for one command. A command on its own is a team of one."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from graftseg.runtime.errors import GraftsegError

_PATIENCE = timedelta(days=7)  # members wait while the leader reads the data, and a dead one ends them all anyway


@dataclass(frozen=True)
class ProcessGroup:
    """`local_size` of its `size` members share this machine, where this one is number `local_rank`."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def launched(cls) -> ProcessGroup:
        """As `torchrun` describes it."""
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return cls()
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def connect(self, has_gpu: bool) -> None:
        from torch import distributed

        if self.size > 1 and not distributed.is_initialized():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=_PATIENCE)
            atexit.register(distributed.destroy_process_group)

    def broadcast[Value](self, value: Value) -> Value:
        """From the leader, to all the others."""
        if self.size > 1:
            from torch import distributed

            distributed.broadcast_object_list([value])
        return value

    def receive(self) -> Any:
        """What the leader sends next. Where it has failed instead, its error is raised."""
        from torch import distributed

        box = [None]
        distributed.broadcast_object_list(box)
        if isinstance(box[0], GraftsegError):
            raise box[0]
        return box[0]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Each member's value, in their order. None goes on before all have come this far."""
        values = [value] * self.size
        if self.size > 1:
            from torch import distributed

            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Around the leader's work, while the others wait to `receive`: its failure becomes theirs."""
        try:
            yield
        except GraftsegError as error:
            self.broadcast(error)
            raise


SINGLE_PROCESS = ProcessGroup()

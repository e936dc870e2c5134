"""A model's tensors and networks, loaded when they are first needed and kept for the next scan."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from safetensors.torch import load
from torch import Tensor

from graftseg.networks.backbones.vit import VisionTransformer
from graftseg.networks.building import build_network
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.pretrained import Pretrained
from graftseg.networks.segmenter import Segmenter
from graftseg.runtime.devices import Compute
from graftseg.store.folder import Snapshot
from graftseg.store.migration import migrate_tensors
from graftseg.store.records import Backbone, Expert, File

_NETWORKS_KEPT = 8  # each holds its own merged copy of the backbone


@dataclass(frozen=True)
class ModelCache:
    """One snapshot of a model on one device. It is safe to use from several threads.

    Entries are keyed by checksummed files, so `of` can share them with a later snapshot.
    """

    model: Snapshot
    compute: Compute
    _entries: dict[tuple[File, Hashable], Any] = field(default_factory=dict, repr=False)
    _lock: AbstractContextManager[bool] = field(default_factory=threading.RLock, repr=False)

    def of(self, model: Snapshot) -> Self:
        return replace(self, model=model)

    def evict_unused(self) -> None:
        """Drop whatever came from files that this snapshot does not have."""
        used = {file for expert in self.model.experts for file in expert.files}
        with self._lock:
            for key in [key for key in self._entries if key[0] not in used]:
                del self._entries[key]

    def cached[Value](self, file: File, kind: Hashable, make: Callable[[], Value]) -> Value:
        """Return what `make` derives from a file. It is called only once for each `kind`."""
        with self._lock:
            value: Value = self._entries.pop((file, kind), None) or make()
            self._entries[file, kind] = value  # the most recently used come last
            networks = [key for key in self._entries if key[1] is Segmenter] if kind is Segmenter else []
            for key in networks[:-_NETWORKS_KEPT]:
                del self._entries[key]
            return value

    def tensors(self, file: File) -> dict[str, Tensor]:
        return self.cached(file, Tensor, lambda: migrate_tensors(load(self.model.read(file))))

    def pretrained(self, backbone: Backbone) -> Pretrained:
        return Pretrained.within(backbone.architecture, self.tensors(backbone.weights))

    def encoder(self, backbone: Backbone) -> VisionTransformer:
        """Return a backbone without any LoRA update, as the router uses it."""
        device = self.compute.device
        return self.cached(backbone.weights, backbone, lambda: VisionTransformer(self.pretrained(backbone)).to(device))

    def stack(self, names: Sequence[str]) -> list[dict[str, Tensor]]:
        """Return the weights of these experts."""
        return [self.tensors(self.model.expert(name).weights) for name in names]

    def spec(self, expert: Expert) -> NetworkSpec:
        text = self.tensors(expert.weights)["gate.text"] if expert.recipe.gate else None
        pretrained, stack = self.pretrained(expert.backbone), self.stack(expert.stacks_on)
        return NetworkSpec(expert.recipe, expert.plan, pretrained, stack, len(expert.heads), text)

    def network(self, expert: Expert) -> Segmenter:
        """Return an expert's network, ready for prediction."""

        def build() -> Segmenter:
            return build_network(self.spec(expert)).frozen(self.tensors(expert.weights), self.compute)

        return self.cached(expert.weights, Segmenter, build)

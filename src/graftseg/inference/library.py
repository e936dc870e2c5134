"""A model's weights, turned into networks when first needed and kept for the next scan."""

from collections.abc import Mapping, Sequence

from safetensors.torch import load
from torch import Tensor

from graftseg.devices import Compute
from graftseg.networks.segmenter import Segmenter
from graftseg.networks.vit import Pretrained, VisionTransformer
from graftseg.store.folder import Snapshot
from graftseg.store.records import Backbone, Expert, File

_NETWORKS_KEPT = 8  # each holds its own merged copy of the backbone


class Library:
    """Everything is keyed by a file's checksum, so `model` can be swapped for a later snapshot."""

    def __init__(self, model: Snapshot, compute: Compute) -> None:
        self.model, self.compute = model, compute
        self._tensors: dict[File, dict[str, Tensor]] = {}
        self._encoders: dict[Backbone, VisionTransformer] = {}
        self._networks: dict[File, Segmenter] = {}

    def tensors(self, file: File) -> dict[str, Tensor]:
        if file not in self._tensors:
            self._tensors[file] = load(self.model.read(file))
        return self._tensors[file]

    def pretrained(self, backbone: Backbone) -> Pretrained:
        return Pretrained.within(backbone.architecture, self.tensors(backbone.weights))

    def encoder(self, backbone: Backbone) -> VisionTransformer:
        if backbone not in self._encoders:
            self._encoders[backbone] = VisionTransformer(self.pretrained(backbone)).to(self.compute.device)
        return self._encoders[backbone]

    def stack(self, names: Sequence[str]) -> list[Mapping[str, Tensor]]:
        return [self.tensors(self.model.expert(name).weights) for name in names]

    def network(self, expert: Expert) -> Segmenter:
        network = self._networks.pop(expert.weights, None)
        if network is None:
            network = Segmenter(
                self.pretrained(expert.backbone),
                self.stack(expert.stacks_on),
                expert.recipe.decoder,
                expert.plan.view.planes,
                len(expert.structures),
            )
            network.freeze(self.tensors(expert.weights))
            network.place(self.compute.device, self.compute.dtype)
        self._networks[expert.weights] = network
        if len(self._networks) > _NETWORKS_KEPT:
            del self._networks[next(iter(self._networks))]
        return network

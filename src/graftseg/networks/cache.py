"""A model's weights, turned into networks when first needed and kept for the next scan."""

from collections.abc import Sequence
from dataclasses import replace

from safetensors.torch import load
from torch import Tensor

from graftseg.config.plan import Plan
from graftseg.config.recipe import Recipe
from graftseg.inference.segmenting import USUAL, Care, segment
from graftseg.networks.backbones.vit import Pretrained, VisionTransformer
from graftseg.networks.cycle import Cycle
from graftseg.networks.seeding import Seeded
from graftseg.networks.segmenter import Design, Segmenter
from graftseg.postprocessing.segmentation import Drawing
from graftseg.routing.supports import Supports
from graftseg.runtime.devices import Compute
from graftseg.scans import Scan
from graftseg.store.folder import Snapshot
from graftseg.store.records import Backbone, Expert, File

_NETWORKS_KEPT = 8  # each holds its own merged copy of the backbone


def build(recipe: Recipe, design: Design) -> Segmenter:
    return Cycle(design) if recipe.adaptation and recipe.adaptation.cycle else Segmenter(design)


class Library:
    """Everything is keyed by a file's checksum, so `model` can be swapped for a later snapshot."""

    def __init__(self, model: Snapshot, compute: Compute) -> None:
        self.model, self.compute = model, compute
        self._tensors: dict[File, dict[str, Tensor]] = {}
        self._encoders: dict[Backbone, VisionTransformer] = {}
        self._supports: dict[tuple[str, File], Supports] = {}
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

    def supports(self, expert: Expert) -> Supports:
        file, key = expert.acceptance.supports, (expert.name, expert.weights)
        if key not in self._supports:
            self._supports[key] = Supports(self.tensors(file), expert.recipe.router.method, expert.acceptance)
        return self._supports[key]

    def design(
        self,
        pretrained: Pretrained,
        stacks_on: Sequence[str],
        recipe: Recipe,
        plan: Plan,
        heads: int,
        text: Tensor | None,
    ) -> Design:
        stack = [self.tensors(self.model.expert(name).weights) for name in stacks_on]
        channels, slices = plan.view.channels, len(plan.view.context_mm)
        return Design(pretrained, stack, recipe.decoder, channels, slices, heads, plan.decoder_layers, text)

    def network(self, expert: Expert) -> Segmenter:
        network = self._networks.pop(expert.weights, None)
        if network is None:
            pretrained, weights = self.pretrained(expert.backbone), self.tensors(expert.weights)
            text = weights.get("gate.text")
            design = self.design(pretrained, expert.stacks_on, expert.recipe, expert.plan, len(expert.heads), text)
            with Seeded(0):
                network = build(expert.recipe, design).frozen(weights, self.compute)
        self._networks[expert.weights] = network
        if len(self._networks) > _NETWORKS_KEPT:
            del self._networks[next(iter(self._networks))]
        return network

    def draw(self, scan: Scan, expert: Expert, care: Care = USUAL) -> Drawing:
        """What the expert draws by itself, which no later expert can change."""
        care = replace(care, may_mirror=expert.plan.augmentation.mirror)
        return segment(scan, self.network(expert), expert.plan.view, expert.heads, expert.parents, self.compute, care)

"""The one place where a network is built."""

import torch

from graftseg.networks import lora
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.cycle import Cycle
from graftseg.networks.seeding import Seeded
from graftseg.networks.segmenter import Segmenter


def build_network(spec: NetworkSpec, generator: torch.Generator | None = None) -> Segmenter:
    """Build a trainable network on the CPU, with LoRA attached. Its method `frozen` prepares it for prediction."""
    with Seeded(generator):
        network = Cycle(spec) if spec.recipe.has_cycle else Segmenter(spec)
        lora.attach(network, spec.recipe.updates.rank)
    return network

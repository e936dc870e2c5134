"""Decoders. To add a network, write one file with a subclass of `contract.Decoder`, and list it in `DECODERS`."""

from graftseg.config.recipe import Recipe
from graftseg.networks.contract import Decoder, InputShape
from graftseg.networks.decoders.setr import SetrDecoder
from graftseg.networks.decoders.unet import UNetDecoder
from graftseg.networks.decoders.unetr import UnetrDecoder
from graftseg.runtime.errors import GraftsegError

DECODERS: dict[str, type[Decoder]] = {"unet": UNetDecoder, "setr": SetrDecoder, "unetr": UnetrDecoder}


def decoder_of(recipe: Recipe) -> type[Decoder]:
    if recipe.decoder.kind not in DECODERS:
        raise GraftsegError(f"decoder.kind is '{recipe.decoder.kind}'. Choose from: {', '.join(DECODERS)}.")
    return DECODERS[recipe.decoder.kind]


def input_shape(recipe: Recipe) -> InputShape:
    return decoder_of(recipe).input_shape

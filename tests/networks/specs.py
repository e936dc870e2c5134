from graftseg.config.augmentation import Augmentation
from graftseg.config.plan import Plan
from graftseg.config.preprocessing import Preprocessing
from graftseg.networks.contract import NetworkSpec
from graftseg.networks.decoders import input_shape


def spec_of(recipe, pretrained, stack=(), channels=1, slices=1, heads=2, layers=1, text=None):
    """Describe a network with the least plan that it needs."""
    preprocessing = Preprocessing(
        windows=[None] * channels, pixel_mm=1, context_mm=range(slices), slab=input_shape(recipe).is_slab
    )
    augmentation = Augmentation(rotation_deg=0, zoom=0, mirror=False, intensity=0)
    plan = Plan(
        preprocessing=preprocessing,
        augmentation=augmentation,
        crop_px=32,
        batch=2,
        focus=0.8,
        minutes=None,
        steps=1,
        decoder_layers=layers,
    )
    return NetworkSpec(recipe, plan, pretrained, stack, heads, text)

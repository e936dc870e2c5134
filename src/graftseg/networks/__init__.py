"""Networks: backbones, LoRA, the gate and decoders, with one place that builds them and one that caches them."""

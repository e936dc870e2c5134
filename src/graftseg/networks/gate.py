"""The language-guided gate of the experts paper (section 2.2.2)."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

_FIRST_SPREAD = 0.1


class Gate(nn.Module):
    """Sends each token to one expert: the newest, whose `text` vector this is, or one of the `earlier`.

    Each expert's text vector is projected to the tokens' width, once for each width in the backbone.
    """

    text: Tensor

    def __init__(self, widths: Iterable[int], text: Tensor, earlier: Sequence[Mapping[str, Tensor]]) -> None:
        super().__init__()
        self.register_buffer("text", text.clone())
        self.projections = nn.ParameterDict()
        for width in sorted(set(widths)):
            self.projections[str(width)] = _FIRST_SPREAD * torch.randn(width, len(text))
            found = [weights[f"gate.projections.{width}"] @ weights["gate.text"] for weights in earlier]
            self.register_buffer(f"earlier_{width}", torch.stack(found) if found else torch.empty(0, width), False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (tokens, width) to weights (tokens, experts). Only each token's highest weight is above 0."""
        width = tokens.shape[1]
        with torch.autocast(tokens.device.type, enabled=False):  # in bf16, near ties would all go to the oldest
            own = self.projections[str(width)] @ self.text
            scores = tokens.float() @ torch.cat([self.get_buffer(f"earlier_{width}"), own[None]]).T / width**0.5
        chosen = scores.argmax(1, keepdim=True)
        return torch.where(chosen == torch.arange(scores.shape[1], device=chosen.device), scores.sigmoid(), 0)

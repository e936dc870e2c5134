import copy

import pytest
import torch

from graftseg.config.recipe_files import load_recipe
from graftseg.training.optimizers import Optimizer, orthogonal, rate_factor

PAPER = load_recipe("setr-moe").schedule


def test_adamw_matches_pytorchs():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3, bias=False) for _ in range(2)))
    theirs, x = copy.deepcopy(ours), torch.randn(2, 3, 8, 8) * 9
    optimizer = Optimizer(ours, PAPER.replace(weight_decay=0.5))
    oracle = torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.5)
    for _ in range(20):
        for network in (ours, theirs):
            network(x).square().mean().backward()
        optimizer.step(PAPER.warmup)
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        oracle.step()
        oracle.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("shape", [(2, 8, 100), (2, 100, 8)])
def test_muon_keeps_a_steps_directions_and_evens_their_lengths(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ orthogonal(matrices) @ v.mT
    torch.testing.assert_close(core, torch.eye(8).expand(2, 8, 8), atol=0.35, rtol=0)


def test_the_rate_warms_up_and_decays_to_zero():
    assert [rate_factor(PAPER, done) for done in (0.05, 0.1, 0.55, 1)] == pytest.approx([0.5, 1, 0.5, 0])

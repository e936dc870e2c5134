"""Measuring forgetting: a case's Dice at each incremental step, from the first expert, the first two, and so on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from graftseg.datasets import Labels
from graftseg.evaluation.scoring import LabelMatching
from graftseg.inference.predictor import Predictor
from graftseg.inference.router import Route
from graftseg.metrics import Score, dice
from graftseg.networks.cache import ModelCache
from graftseg.routing.matching import owners

type StepScores = Sequence[Score] | None


def scores_by_step(
    route: Route, labels: Labels, last: Sequence[Score], matching: LabelMatching, cache: ModelCache
) -> Iterator[StepScores]:
    """Yield a case's scores at each step, or None where it is refused. `route` and `last` are the whole model's.

    One expert's distance depends on no other expert, so the scan is not routed again. It is predicted again only at
    the steps where its mask can differ.
    """
    known: dict[tuple[str, ...], StepScores] = {_contributors(route): last, (): None}
    for count in range(1, len(route.matches) + 1):
        step = replace(route, owners=owners(route.matches[:count]), matches=route.matches[:count])
        if (contributors := _contributors(step)) not in known:
            model = replace(cache.model, experts=cache.model.experts[:count])
            result = Predictor(cache.of(model)).predict(route.frames[0], step)
            pairs = matching.pairs(matching.prediction(result), labels)
            known[contributors] = [score.with_dice(dice(*pair[1:])) for score, pair in zip(last, pairs, strict=True)]
        yield known[contributors]


def _contributors(route: Route) -> tuple[str, ...]:
    """Return the experts that the mask depends on: the scan's family, and any that share a gate with those that run."""
    running = {expert.name for expert in route.owners.values()}
    experts = [match.expert for match in route.matches if running]
    return tuple(e.name for e in experts if e.family == route.family or (e.recipe.gate and running & {*e.stacks_on}))

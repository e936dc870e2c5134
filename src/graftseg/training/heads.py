"""The records of an expert's structures, with what its labels showed of how each may be drawn."""

from collections.abc import Mapping, Sequence

from graftseg import datasets
from graftseg.labels.hierarchy import ancestors
from graftseg.planning.priors import measure_priors
from graftseg.planning.shapes import annotated_shapes, is_single_component, keeps_together, overlapping
from graftseg.routing.placement import Placement
from graftseg.store.records import Structure
from graftseg.training.preparation import Prepared


def describe_heads(
    found: Sequence[datasets.Structure],
    placement: Placement,
    auxiliaries: Sequence[Structure],
    prepared: Prepared,
    parents: Mapping[str, str],
) -> list[Structure]:
    """The data's structures, then the guides."""
    measured = prepared.measured
    overlaps = overlapping(measured, placement.names, parents)
    heads = [
        Structure(
            name=name,
            value=value,
            data_value=own.value,
            data_colour=own.colour if len(found) > 1 else None,
            # In a map, whatever overlaps a structure may cut it in two.
            single_component=is_single_component(annotated_shapes(measured, index)) and name not in overlaps,
            overlaps=name in overlaps,
        )
        for index, (name, value, own) in enumerate(zip(placement.names, placement.values, found, strict=True))
    ] + list(auxiliaries)
    for index, head in enumerate(heads):
        nested = [place for place, other in enumerate(heads) if head.name in ancestors(other.name, parents)]
        if not keeps_together(measured, index, nested):
            heads[index] = head.replace(single_component=False)
    priors = measure_priors(measured, prepared.training, prepared.cache.preprocessing.is_2d)
    return [head.replace(prior=prior, is_labelled=bool(prior)) for head, prior in zip(heads, priors, strict=True)]

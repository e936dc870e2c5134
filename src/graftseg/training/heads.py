"""The records of an expert's structures, with what the labels showed about their shapes."""

from collections.abc import Mapping, Sequence

from graftseg.labels.hierarchy import ancestors
from graftseg.planning.nesting import overlapping
from graftseg.planning.priors import measure_priors
from graftseg.planning.shapes import annotated_shapes, is_single_component, keeps_together
from graftseg.routing.placement import Placement
from graftseg.store.records import Structure
from graftseg.training.job import Job
from graftseg.training.preparation import Prepared


def describe_heads(
    job: Job, placement: Placement, auxiliaries: Sequence[Structure], prepared: Prepared, parents: Mapping[str, str]
) -> list[Structure]:
    """Return a record for each output of the network: the data's structures, and then the auxiliary ones."""
    measured, settings = prepared.measured, job.recipe.planning
    overlaps = overlapping(measured, placement.names, parents, settings.structures)
    heads = [
        Structure(
            name=name,
            value=value,
            data_value=own.value,
            data_colour=own.colour if len(job.structures) > 1 else None,
            # In a label map, a structure may be cut in two by one that overlaps it.
            single_component=is_single_component(annotated_shapes(measured, index), settings) and name not in overlaps,
            overlaps=name in overlaps,
        )
        for index, (name, value, own) in enumerate(zip(placement.names, placement.values, job.structures, strict=True))
    ] + list(auxiliaries)
    for index, prior in enumerate(measure_priors(measured, prepared.training, prepared.cache.preprocessing.is_2d)):
        head = heads[index]
        nested = [inner for inner, other in enumerate(heads) if head.name in ancestors(other.name, parents)]
        is_single = head.single_component and keeps_together(measured, index, nested, settings)
        heads[index] = head.replace(single_component=is_single, prior=prior, is_labelled=bool(prior))
    return heads


def with_more_cleanup(head: Structure, parents: Mapping[str, str]) -> Structure:
    """Mark an organ for clean-up if it is usually connected, since false positives are far likelier after `adapt`.

    An organ that holds or overlaps another structure is left as it is, since the clean-up could remove that too.
    """
    is_alone = not head.overlaps and head.name not in parents.values()
    is_connected = head.prior and head.prior.is_organ and head.prior.is_single
    return head.replace(single_component=True) if is_alone and is_connected else head

"""The frozen networks under a new expert: taken from the model where it has them, and fetched where not."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save

from graftseg.inference.library import Library
from graftseg.networks.checkpoints import fetch
from graftseg.networks.vit import Pretrained
from graftseg.recipes import Recipe, Source
from graftseg.store.records import Backbone
from graftseg.store.writing import Writer


@dataclass(frozen=True)
class Foundation:
    record: Backbone
    pretrained: Pretrained

    @classmethod
    def stored(cls, record: Backbone, library: Library) -> "Foundation":
        return cls(record, library.pretrained(record))

    @classmethod
    def of(cls, source: Source, library: Library, writer: Writer) -> "Foundation":
        """A fetched backbone is staged into the model, which then needs neither hub nor folder again."""
        for expert in library.model.experts:
            for record in (expert.backbone, expert.acceptance.encoder):
                if source.revision and record.source == source:
                    return cls.stored(record, library)
        pretrained, source = fetch(source), _anonymous(source)
        file = writer.stage(
            "backbones", Path(source.name).name, ".safetensors", save(dict(pretrained.weights))
        )
        return cls(Backbone(source=source, architecture=pretrained.architecture, weights=file), pretrained)


def without_paths(recipe: Recipe) -> Recipe:
    """The recipe as it is stored: a model tells nothing of the folders on the machine that made it."""
    router = recipe.router.model_copy(
        update={"encoder": recipe.router.encoder and _anonymous(recipe.router.encoder)}
    )
    return recipe.model_copy(update={"backbone": _anonymous(recipe.backbone), "router": router})


def _anonymous(source: Source) -> Source:
    return source if source.revision else source.model_copy(update={"name": Path(source.name).resolve().name})

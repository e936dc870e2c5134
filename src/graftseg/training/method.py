"""What differs between ways of training: the objective that is fitted, and how the result is validated."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from graftseg.store.adaptation import Adaptation
from graftseg.store.records import Training
from graftseg.training.fitting import Fitted, TrainingConfig
from graftseg.training.hierarchy import HierarchyBuilder
from graftseg.training.job import Job
from graftseg.training.training_data import TrainingData


@dataclass(frozen=True)
class Validated:
    """What validation adds to the expert's record. `doubtful` are structures whose masks will need review."""

    training: Training
    prototypes: Tensor
    parents: dict[str, str]
    doubtful: tuple[str, ...] = ()
    adaptation: Adaptation | None = None


@dataclass
class Method(ABC):
    """The pipeline's fit and validate stages. `learn` and `adapt` each have a subclass."""

    job: Job
    config: TrainingConfig
    data: TrainingData
    hierarchy: HierarchyBuilder

    @abstractmethod
    def fit(self) -> Fitted:
        """Build the network and its objective, and run the training loop."""

    @abstractmethod
    def validate(self, fitted: Fitted) -> Validated:
        """Estimate how good the network is. Raise `TrainingError` if it must not be stored."""

"""What a plan depends on besides the data: the budget, the hardware, the recipe and the user's overrides."""

import math
from dataclasses import dataclass, replace

from graftseg.config.budget import Budget
from graftseg.config.overrides import Overrides
from graftseg.config.plan import Plan
from graftseg.config.planning import PlanningSettings
from graftseg.config.recipe import Recipe
from graftseg.runtime.devices import Compute


@dataclass(frozen=True)
class PlanningContext:
    """A rule whose result other rules depend on reads it through `overrides.get`, so that those follow the user."""

    budget: Budget
    compute: Compute
    recipe: Recipe
    overrides: Overrides

    @property
    def settings(self) -> PlanningSettings:
        return self.recipe.planning

    @property
    def cores(self) -> int:
        compute = self.compute
        each = compute.threads if compute.device.type == "cpu" else self.settings.crops.cores_per_gpu
        return compute.processes.size * each

    @property
    def crops(self) -> float:
        """The nominal number of crops that the whole run trains on."""
        budget, rules = self.budget, self.settings.crops
        return (budget.steps or 0) * rules.cpu_batch + (budget.minutes or 0) * self.cores * rules.per_core_minute

    @property
    def effort(self) -> float:
        """The size of the budget, where 1 is five minutes on two cores."""
        return max(self.crops / (10 * self.settings.crops.per_core_minute), 0.25)

    @property
    def batch(self) -> int:
        """The recipe's batch size if it has one. Otherwise it grows with the effort."""
        return self.recipe.schedule.batch or min(round(self.settings.crops.cpu_batch * float(self.effort**0.28)), 64)

    def budget_for(self, structures: int, cases: int, is_adapting: bool = False) -> Budget:
        """Return the budget, with a length chosen for the data if the user gave none."""
        if self.budget.minutes or self.budget.steps:
            return self.budget
        on_one_core = min(8 + (4.5 if is_adapting else 1.5) * structures, 60) * min(max(cases / 100, 1) ** 0.25, 3)
        return replace(self.budget, minutes=max(2, round(on_one_core / self.cores**0.75)))

    def overridden(self, plan: Plan, is_final: bool = False) -> Plan:
        """Apply the overrides to a plan, round its batch up to an equal share for each process, and validate it.

        The region of interest and self-training are derived last, so only a final plan gets their overrides.
        """
        plan = self.overrides.apply(plan, skipping=() if is_final else ("inference.roi", "self_training"))
        processes = self.compute.processes.size
        return Plan.model_validate(plan.model_dump() | {"batch": math.ceil(plan.batch / processes) * processes})

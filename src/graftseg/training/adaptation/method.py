"""The training method of `adapt`: fit an objective to unlabelled scans, and estimate the result's quality."""

from contextlib import suppress
from functools import partial

from graftseg.datasets import Case
from graftseg.inference.segmenting import LoadedExpert
from graftseg.networks.cycle import Cycle
from graftseg.runtime.errors import DataError, TrainingError
from graftseg.scans import Scan
from graftseg.store.adaptation import Adaptation
from graftseg.training.adaptation.channel_mapping import best_mapped_network
from graftseg.training.adaptation.quality import QualityEstimator, QualityReport
from graftseg.training.fitting import Fitted
from graftseg.training.loop import fit
from graftseg.training.method import Method, Validated
from graftseg.training.objective import Objective
from graftseg.training.objectives.cycle import CyclePrototypes
from graftseg.training.objectives.self_training import SelfTraining
from graftseg.training.pseudo_labels.predictions import CachedScanPredictor
from graftseg.training.pseudo_labels.teacher import Teacher
from graftseg.transforms.domain_sampling import DomainSampler, domains
from graftseg.transforms.label_codes import EncodedLabels


class DomainAdaptation(Method):
    """Self-training with a mean teacher or, if the recipe has that table, the adaptation paper's cycle."""

    def fit(self) -> Fitted:
        job, config, data, settings = self.job, self.config, self.data, self.config.recipe.adaptation
        assert settings and data.unlabelled
        start, labelled, rng = job.start, data.labelled, config.rng
        predictor = CachedScanPredictor(data.plan, data.heads, data.parents, config.compute, settings.filtering)
        target_scans = data.unlabelled.cache, data.unlabelled.training
        self._estimator = QualityEstimator(*target_scans, predictor, settings.quality)

        # The source's Dice says little about the target's, so only the user's own split holds cases out.
        cached = (
            (labelled.cache, [*labelled.training, *labelled.joining_later, *labelled.synthetic]) if labelled else None
        )
        # Domain randomisation removes a lesion's contrast, and without a source nothing else shows it.
        finds_lesions = not labelled and start and start.plan.augmentation.synthetic_lesions
        randomised = 0 if finds_lesions else settings.style
        source, target = domains(cached, target_scans, randomised, settings.randomisation)
        sampler_of = partial(DomainSampler, plan=data.plan, covers=config.covers, rng=rng, settings=settings.crops)
        prototypes = job.cache.tensors(start.prototypes)["prototypes"] if start and start.prototypes else None
        if labelled or job.checkpoint.saved:
            network = config.trainable()
        else:
            plain = sampler_of(target.less_randomised(0))
            network = best_mapped_network(config, prototypes, plain, self._estimator)

        objective: Objective
        shared = config.recipe.objective, config.compute
        if isinstance(network, Cycle):
            assert source
            network.copy_to_source()
            batches = sampler_of(source).batch, sampler_of(target).batch
            objective = CyclePrototypes(network, *shared, *batches)
        else:
            teacher, sampler = Teacher(target, predictor, config), sampler_of(source) if source else None
            objective = SelfTraining(network, *shared, settings, sampler, teacher, sampler_of, prototypes)

        estimating_s = self._estimator.reserve_s(network, config.budget)
        self._comparing_s = estimating_s * self.hierarchy.wants_more
        with job.progress.task(f"Adapting {job.name}") as update:
            return fit(config, objective, lambda: estimating_s + self._comparing_s, update)

    def validate(self, fitted: Fitted) -> Validated:
        config, labelled, settings = self.config, self.data.labelled, self.config.recipe.adaptation
        assert settings
        entries = self._estimator.entries_in_time(config.budget, self._comparing_s)
        report = self._estimator.estimate(config.frozen(fitted.weights), entries, fitted.prototypes)
        adaptation = self._accept_or_refuse(report)
        if self.hierarchy.wants_more:
            self._compare_with_family(config.loaded(fitted.weights), settings.compared_cases)
        training = fitted.record(len(labelled.training) + len(labelled.joining_later) if labelled else 0)
        parents = self.hierarchy.parents((), self.data.parents)
        return Validated(training, report.prototypes, parents, adaptation=adaptation)

    def _accept_or_refuse(self, report: QualityReport) -> Adaptation:
        """Return the record of the adaptation. Raise `TrainingError` if its quality is too low to store it."""
        settings, start = self.config.recipe.adaptation, self.job.start
        assert settings and self.data.unlabelled
        estimates = report.estimates([head for head in self.config.heads if not head.is_auxiliary])
        adaptation = Adaptation(
            started_from=start.name if start else None,
            had_source=bool(self.data.labelled),
            target_cases=len(self.data.unlabelled.training),
            assessed_cases=len(report.cases),
            estimates=estimates,
            verdict="doubtful",
        )
        least = settings.quality.missed_share * settings.least_quality
        missed = [name for name, each in estimates.items() if each.quality < least]
        if adaptation.quality < settings.least_quality or 2 * len(missed) > len(estimates):
            raise TrainingError(
                f"The adaptation did not work, and nothing was stored. Its quality, estimated without labels, is "
                f"{adaptation.quality:.2f}, where {settings.least_quality:g} is needed"
                + (f", and {', '.join(missed)} could not be found reliably" if missed else "")
                + ". Check that the scans show the structures whole, at their true spacing, or give more --minutes."
            )
        return adaptation if adaptation.doubtful else adaptation.replace(verdict="plausible")

    def _compare_with_family(self, expert: LoadedExpert, most_cases: int) -> None:
        """Find how the new structures nest in the family's. With no target labels, only predictions can show it."""
        count, hierarchy, cases = len(self.job.structures), self.hierarchy, self.job.served

        def compare(case: Case, scan: Scan, _: object) -> None:
            indices = expert.segment(scan).indices
            hierarchy.add(case, scan, EncodedLabels.plain(indices * (indices <= count), [True] * count))

        with suppress(DataError):  # a bad scan that training had no time to read must not lose the training
            cases.read(
                cases.cases[:most_cases], compare, lambda: not hierarchy.wants_more or self.config.budget.left_s < 0
            )

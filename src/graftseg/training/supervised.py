"""Training on labelled cases, which is what `learn` does. Rank 0 checks the labels, and starts a `SupervisedRun`."""

from graftseg.training.fitting import Fitted
from graftseg.training.label_check import LabelCheck
from graftseg.training.method import Method, Validated
from graftseg.training.supervised_run import SupervisedRun
from graftseg.training.validation import Validation


class SupervisedLearning(Method):
    def fit(self) -> Fitted:
        job, config, prepared, settings = self.job, self.config, self.data.labelled, self.config.recipe.training
        assert prepared and job.labelled
        self._prepared = prepared
        self._check = LabelCheck.of(prepared.cache, prepared.training + prepared.rejoining, settings.label_check)
        # If the labels fail the check, the held-out score decides, so it must not be taken too soon.
        least_steps = 0 if self._check.has_passed else settings.label_check.least_steps
        entries = prepared.training + prepared.synthetic
        run = SupervisedRun(config, entries, prepared.rejoining, least_steps, self.data.lesions, job.request.objective)
        validation = Validation(job.labelled.dataset, prepared.held_out, config) if prepared.held_out else None
        with job.progress.task(f"Learning {job.name}") as update:
            return config.compute.processes.broadcast(run).train(prepared.cache, validation, update)

    def validate(self, fitted: Fitted) -> Validated:
        prepared = self._prepared
        training = fitted.record(len(prepared.training), len(prepared.held_out))
        if training.scored_step:
            training = training.replace(cases=training.cases + len(prepared.rejoining))
        doubtful = self._check.doubtful(self.hierarchy.placement.names, training, self.job.request.force)
        return Validated(training, fitted.prototypes, self.data.parents, doubtful)

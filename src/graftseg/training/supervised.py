"""Training on labelled cases, which is what `learn` does."""

from graftseg.training.fitting import Fitted
from graftseg.training.label_check import STEPS_TO_TELL, LabelCheck
from graftseg.training.method import Method, Validated
from graftseg.training.supervised_run import SupervisedRun
from graftseg.training.validation import Validation


class SupervisedLearning(Method):
    def fit(self) -> Fitted:
        job, config, prepared = self.job, self.config, self.data.labelled
        assert prepared and job.labelled
        self._prepared, self._labels = prepared, LabelCheck.of(prepared.cache, [*prepared.training, *prepared.spare])
        # Where the labels are in doubt, the held-out score decides, and must not be taken too soon.
        least_steps = 0 if self._labels.follow_images else STEPS_TO_TELL
        entries = [*prepared.training, *prepared.synthetic]
        run = SupervisedRun(config, entries, prepared.spare, least_steps, self.data.lesions, job.request.objective)
        validation = Validation(job.labelled.dataset, prepared.held_out, config)
        with job.progress.task(f"Learning {job.name}") as update:
            return config.compute.processes.broadcast(run).train(prepared.cache, validation, update)

    def validate(self, fitted: Fitted) -> Validated:
        prepared = self._prepared
        training = fitted.record(len(prepared.training), len(prepared.held_out))
        if training.scored_step:
            training = training.replace(cases=len(prepared.training) + len(prepared.spare))
        doubtful = self._labels.doubtful(self.hierarchy.placement.names, training, self.job.request.force)
        return Validated(training, fitted.prototypes, self.data.parents, doubtful)

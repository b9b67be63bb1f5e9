"""Checks that a layer has the declared weights, and trains those that it should."""

from layers_conform.cases.case import Case
from layers_conform.trial import Trial


def check(trial: Trial) -> None:
    def body(case: Case) -> None:
        subject = trial.subject(case).build()
        declared = trial.spec.definition(**case.options).weights(case.input_shape)
        variables = {case.slots[key].argument: v for key, v in subject.variables.items()}
        trial.require(len(variables) == len(declared), "Two weights share a name in the spec.")
        for weight in declared:
            trainable = variables[weight.name].trainable
            trial.require(trainable == weight.trainable, f"{weight.name} has {trainable=}.")

    # A Keras layer gets many more in the part on its initial values.
    trial.for_cases(2 if trial.is_keras else 16, body)

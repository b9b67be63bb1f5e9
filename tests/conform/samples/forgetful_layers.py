"""Layers that compute the right values, and lose something on the way to a copy."""

import keras
import plain_layers as plain

import layers_lib as ll


def without(config, *endings):
    return {key: value for key, value in config.items() if not key.endswith(endings)}


class ConvWithoutWeightOptions(ll.Conv):
    def get_config(self):
        return without(super().get_config(), "regularizer", "constraint", "initializer")


class ConvWithoutOneConstraint(ll.Conv):
    def get_config(self):
        return without(super().get_config(), "pointwise_constraint")


class DropoutWithoutSharedAxes(ll.Dropout):
    def get_config(self):
        return without(super().get_config(), "shared_axes")


class HeadWithoutChunkSize(ll.CrossEntropyHead):
    """The option is private, and changes no result."""

    def get_config(self):
        return without(super().get_config(), "chunk_size")


class RoundsEpsilon(plain.LayerNorm):
    def get_config(self):
        return super().get_config() | {"epsilon": round(self.epsilon, 2)}


class UntiesItsBlocks(ll.RecomputeStack):
    def get_config(self):
        blocks = [keras.saving.serialize_keras_object(block) for block in self.blocks]
        return without(super().get_config(), "shared_layers") | {"blocks": blocks}


class PicklesWithoutWeights(plain.LayerNorm):
    def __reduce__(self):
        return _rebuilt, (type(self), self.get_config(), self.get_build_config())


def _rebuilt(kind, config, build_config):
    layer = kind.from_config(config)
    layer.build_from_config(build_config)
    return layer


class Scales(keras.Layer):
    """Right. It keeps no attribute for its options, and no config spells them as they came."""

    def __init__(self, factor=1.0, mode="multiply", scale_regularizer=None, **kwargs):
        super().__init__(**kwargs)
        sign, regularizer = {"multiply": 1, "divide": -1}[mode], scale_regularizer
        stored = keras.regularizers.serialize(keras.regularizers.get(regularizer))
        self._given = regularizer
        self._apply = lambda x: x * (2 * factor) ** sign
        self._config = lambda: {"factor": factor, "mode": mode, "scale_regularizer": stored}

    def build(self, shape):
        self.scale = self.add_weight((), "random_normal", regularizer=self._given)

    def call(self, inputs):
        return self._apply(inputs) * self.scale

    def get_config(self):
        return super().get_config() | self._config()


class ScalesWithoutMode(Scales):
    def get_config(self):
        return without(super().get_config(), "mode")


class ScalesWithoutFactor(Scales):
    def get_config(self):
        return without(super().get_config(), "factor")


class CannotStoreARegularizer(Scales):
    def get_config(self):
        if self._given:
            return self.no_such_attribute
        return super().get_config()

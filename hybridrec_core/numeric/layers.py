"""Neural network layers and the optimizer that the ranker and the sequence model share."""

import numpy as np

from hybridrec_core.numeric.arrays import Array
from hybridrec_core.numeric.parallel import kernel

FIRST_MOMENT_DECAY = 0.9
SECOND_MOMENT_DECAY = 0.99
LAYER_NORM_EPSILON = 1e-5


def apply_relu_layer(inputs: Array, weights: Array, biases: Array) -> Array:
    """Return max(`inputs` @ `weights`.T + `biases`, 0): (rows, outputs) from (rows, inputs)."""
    activations = inputs @ weights.T
    activations += biases
    return np.asarray(np.maximum(activations, 0, out=activations))


def backpropagate_relu_layer(inputs: Array, activations: Array, gradients: Array) -> tuple[Array, Array]:
    """Return the gradients of the weights and the biases of `apply_relu_layer`.

    `gradients`, with respect to `activations`, is masked in place to that of the pre-activations.
    """
    gradients *= activations > 0
    return gradients.T @ inputs, gradients.sum(axis=0)


@kernel
def apply_layer_norm(inputs: Array) -> tuple[Array, Array]:
    """Return `inputs` with each row standardized, and the inverse of each row's standard deviation."""
    outputs = np.empty_like(inputs)
    scales = np.empty(len(inputs), np.float32)
    width = inputs.shape[1]
    for row in range(len(inputs)):
        mean = np.float32(0)
        for column in range(width):
            mean += inputs[row, column] / np.float32(width)
        variance = np.float32(LAYER_NORM_EPSILON)
        for column in range(width):
            variance += (inputs[row, column] - mean) ** 2 / np.float32(width)
        scale = np.float32(1) / np.sqrt(variance)
        scales[row] = scale
        for column in range(width):
            outputs[row, column] = (inputs[row, column] - mean) * scale
    return outputs, scales


@kernel
def backpropagate_layer_norm(outputs: Array, scales: Array, gradients: Array) -> Array:
    """Return the gradient of the inputs of `apply_layer_norm`, given its results and their `gradients`."""
    input_gradients = np.empty_like(gradients)
    width = outputs.shape[1]
    for row in range(len(outputs)):
        mean = np.float32(0)
        projection = np.float32(0)
        for column in range(width):
            mean += gradients[row, column] / np.float32(width)
            projection += gradients[row, column] * outputs[row, column] / np.float32(width)
        scale = scales[row]
        for column in range(width):
            centered = gradients[row, column] - mean - outputs[row, column] * projection
            input_gradients[row, column] = centered * scale
    return input_gradients


class Adam:
    """Adam (Kingma and Ba, 2015) over float32 `parameters`, which it updates in place."""

    def __init__(self, parameters: list[Array]) -> None:
        self._parameters = parameters
        self._moments = [np.zeros((2, parameter.size), np.float32) for parameter in parameters]
        self._step_count = 0

    def apply_gradients(self, gradients: list[Array], learning_rate: float) -> None:
        """Take one step, given a gradient for each parameter."""
        self._step_count += 1
        for parameter, gradient, moments in zip(self._parameters, gradients, self._moments, strict=True):
            flat_gradient = gradient.astype(np.float32, copy=False).ravel()
            _update_dense(parameter.reshape(-1), flat_gradient, moments, self._step_count, learning_rate)


@kernel
def _update_dense(parameter: Array, gradient: Array, moments: Array, step: int, learning_rate: float) -> None:
    step_size = np.float32(learning_rate / (1 - FIRST_MOMENT_DECAY**step))
    square_correction = np.float32(1 / (1 - SECOND_MOMENT_DECAY**step))
    means = moments[0]
    squares = moments[1]
    for index in range(len(parameter)):
        means[index] += np.float32(1 - FIRST_MOMENT_DECAY) * (gradient[index] - means[index])
        squares[index] += np.float32(1 - SECOND_MOMENT_DECAY) * (gradient[index] ** 2 - squares[index])
        deviation = np.sqrt(squares[index] * square_correction) + np.float32(1e-8)
        parameter[index] -= step_size * means[index] / deviation

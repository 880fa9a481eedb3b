"""Put a classifier's graph between uint8 photos of any size and their labels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from occamnets.backends.onnx_graph import Scope, rows_of, sides_of
from occamnets.data.preprocessing import Preprocessing

# Pillow's filters, as sums of weight * max(0, reach - distance) ** power.
_FILTERS: dict[str, list[tuple[float, int, int]]] = {
    "bilinear": [(1, 1, 1)],
    "bicubic": [(0.5, 2, 3), (-0.5, 2, 2), (-2, 1, 3), (1, 1, 2)],
}
_ONE = 2**22  # in its fixed-point weights


def photo_graph(
    classifier: onnx.ModelProto, preprocessing: Preprocessing, classes: Sequence[str]
) -> onnx.ModelProto:
    scope = Scope("photo")
    logits, *_ = scope.inline(classifier, [prepared(scope, preprocessing)])
    logits = scope.class_logits(logits, *sides_of(classifier.graph.output[0]))
    answers = scope.add("ArgMax", logits, axis=1, keepdims=0)
    label = scope.add("Gather", scope.constant(classes, object), answers)
    return scope.model(
        [rows_of("images", "height", "width", 3, kind=TensorProto.UINT8)],
        [label, scope.add("Softmax", logits)],
        [rows_of("label", kind=TensorProto.STRING), rows_of("probabilities", len(classes))],
        classifier,
    )


def prepared(scope: Scope, preprocessing: Preprocessing) -> str:
    """What `preprocessing` makes of `images`.

    ONNX's Resize cannot crop between pixels as Pillow does, and int8 turns even one grey level
    into other answers. So each axis is a product with Pillow's own weights, rounded as it rounds.
    """
    if preprocessing.interpolation not in _FILTERS:
        raise ValueError(
            f"Only {' and '.join(_FILTERS)} resizing can go into the file, not "
            f"{preprocessing.interpolation}. Export the model without its preprocessing."
        )
    op = partial(_operate, scope, np.float64)  # which holds its fixed-point sums exactly
    mean, std = (np.reshape(x, (-1, 1, 1)) for x in (preprocessing.mean, preprocessing.std))
    sides = op("Cast", op("Shape", "images", start=1, end=3), to=TensorProto.DOUBLE)
    pixels = op("Cast", op("Transpose", "images", perm=[0, 3, 1, 2]), to=TensorProto.DOUBLE)
    for axis in (1, 0):
        weights, inside = _weights(scope, preprocessing, sides, axis)
        pixels = op("MatMul", pixels, weights) if axis else op("MatMul", weights, pixels)
        pixels = op("Clip", op("Floor", op("Add", pixels, 0.5)), 0, 255)
        pixels = op("Where", inside, pixels, (255 * mean).round())
    op, pixels = partial(_operate, scope, np.float32), op("Cast", pixels, to=TensorProto.FLOAT)
    return op("Div", op("Sub", op("Div", pixels, 255), mean), std)


def _weights(scope: Scope, preprocessing: Preprocessing, sides: str, axis: int) -> tuple[str, str]:
    """Build the resize matrix for one axis, and a mask of the new pixels that are not padding.

    The matrix is built in the orientation in which it is used, since ONNX Runtime up to 1.24 cannot
    multiply by transposed doubles.
    """
    op, size = partial(_operate, scope, np.float64), preprocessing.size
    side = op("Gather", sides, scope.constant(axis))

    def single(number: str) -> str:
        """Pillow holds its box in float32."""
        return op("Cast", op("Cast", number, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)

    if preprocessing.fit == "crop":
        kept = op("Mul", op("ReduceMin", sides, keepdims=0), preprocessing.crop_share)
        start = op("Div", op("Sub", side, kept), 2)
        start, end = single(start), single(op("Add", start, kept))
        step = op("Div", single(op("Sub", end, start)), size)
    else:
        square = int(size / preprocessing.crop_share)
        longest = op("ReduceMax", sides, keepdims=0) if preprocessing.fit == "pad" else side
        resized = op("Max", op("Round", op("Div", op("Mul", side, square), longest)), 1)
        padding = op("Floor", op("Div", op("Sub", square, resized), 2))
        step = op("Div", side, resized)
        start = op("Mul", op("Sub", round((square - size) / 2), padding), step)
    centres = op("Add", start, op("Mul", step, np.expand_dims(np.arange(size), 1 - axis) + 0.5))
    inside = op("And", op("Greater", centres, 0), op("Less", centres, side))
    old_centres = op("Unsqueeze", op("Range", 0.5, side, 1), scope.constant([axis]))
    offsets = op("Sub", old_centres, op("Clip", centres, 0, side))
    distances = op("Div", op("Abs", offsets), op("Max", step, 1))
    terms = (
        op("Mul", weight, op("Pow", op("Max", op("Sub", reach, distances), 0), power))
        for weight, reach, power in _FILTERS[preprocessing.interpolation]
    )
    weights = op("Sum", *terms)
    weights = op("Div", weights, op("ReduceSum", weights, scope.constant([1 - axis])))
    return op("Div", op("Round", op("Mul", weights, _ONE)), _ONE), inside


def _operate(scope: Scope, dtype: type, operator: str, *inputs: Any, **attributes: Any) -> str:
    """Any input that is no name becomes a constant of `dtype`."""
    names = (each if isinstance(each, str) else scope.constant(each, dtype) for each in inputs)
    return scope.add(operator, *names, **attributes)

"""The cues of Biased MNISTv2, and how each is tied to the digit."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

UNBIASED = 0.1
VALUES = 10
# Each factor, and the one that it is tied to.
PARENTS = {
    "digit_color": "digit",
    "digit_scale": "digit",
    "digit_position": "digit_scale",
    "texture": "digit",
    "texture_color": "texture",
    "letter": "digit",
    "letter_color": "letter",
}
FACTORS = tuple(PARENTS)
_GO_WITH_THEIR_PARENT = ("texture_color", "letter_color")


def draw_factors(
    digits: np.ndarray,
    p_bias: float | Mapping[str, float],
    rng: np.random.Generator,
    without: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Each factor takes its parent's value with probability `p_bias`, else one of the others."""
    chances = p_bias if isinstance(p_bias, Mapping) else dict.fromkeys(FACTORS, p_bias)
    _check(chances, without)
    values = {"digit": digits}
    for name, parent in PARENTS.items():
        # Drawn even for an absent factor, so that switching one off changes no other's draws.
        shift = rng.integers(1, VALUES, len(digits))
        shift *= rng.random(len(digits)) >= chances.get(name, UNBIASED)
        values[name] = (values[parent] + shift * (name not in without)) % VALUES
    absent = {*without, *(name for name in _GO_WITH_THEIR_PARENT if PARENTS[name] in without)}
    return {name: values[name] for name in FACTORS if name not in absent}


def _check(chances: Mapping[str, float], without: Collection[str]) -> None:
    for name in (*chances, *without):
        if name not in FACTORS:
            raise ValueError(f"There is no factor {name!r}. List some of: {', '.join(FACTORS)}.")
    for chance in chances.values():
        if not 0 <= chance <= 1:
            raise ValueError(f"p_bias is a probability, from 0 to 1, not {chance}.")

"""Clocks with made-up times, so that no test depends on the speed of its machine."""

from contextlib import contextmanager
from itertools import count
from weakref import WeakSet

from occamnets.backends.step import Step
from occamnets.tune.measure import CLOCK, Clock

FULL_SIDE = 32


@contextmanager
def using(clock):
    token = CLOCK.set(clock)
    try:
        yield clock
    finally:
        CLOCK.reset(token)


def price(step):
    """Seconds for an image."""
    depth = 1 if step.exit is None else (step.exit - (step.after or 0)) / 4
    precision = 1 if step.precision == "float32" else 0.5
    return 1e-3 * depth * (step.size / FULL_SIDE) ** 2 * precision


class PricedSteps(Clock):
    """A step of `speed_up` runs once, and is said to take its `price`."""

    def __init__(self):
        self._done = WeakSet()

    def seconds(self, job, run, device):
        if not (isinstance(job, tuple) and isinstance(job[0], Step)):
            return super().seconds(job, run, device)
        if run not in self._done:
            self._done.add(run)
            run()
        return job[1] * price(job[0])


class Ticking(PricedSteps):
    """Each look at it takes a tenth of a second."""

    def __init__(self):
        super().__init__()
        self.now = count(step=0.1).__next__


class PricedStages(Clock):
    """For a row, each of an OccamNet's stages is said to take `stage`, and its heads `heads`."""

    def __init__(self, stage=2, heads=(0, 0.1, 0.1, 0), plain_head=0):
        self.stage, self.heads, self.plain_head = stage, heads, plain_head

    def seconds(self, job, run, device):
        if job == "plain":
            return self.plain_head
        kind, exit, rows = job
        return rows * (self.stage if kind == "stage" else self.heads[exit])

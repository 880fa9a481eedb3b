"""The earlier names of modules whose classes users may have pickled."""

import sys

from occamnets.inference.search import operating_point

sys.modules["occamnets.inference.calibration.result"] = operating_point

"""Say in a few lines what a model's exits do."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from occamnets.model.ledger import Ledger


def summary(names: Sequence[str], thresholds: Tensor, floors: Tensor, ledger: Ledger) -> str:
    if thresholds.is_meta:
        return "The thresholds are on the meta device."
    # Its figures hold for its own thresholds, and not for those that anyone else has set.
    is_current = bool(ledger.steps > 0) and thresholds[1:-1].equal(ledger.thresholds()[1:-1])
    rates, costs, width = ledger.exit_rates(), ledger.costs(), max(map(len, [*names, "Exit"]))
    lines = [f"{'Exit':{width}}  Threshold" + is_current * "  Share  Points lost"]
    for j, name in list(enumerate(names))[1:]:
        is_last = j == len(names) - 1
        state = (
            "last" if is_last else "shut" if thresholds[j] > 1 else f"{float(thresholds[j]):.3f}"
        )
        cost = "" if is_last else f"{round(100 * float(costs[j]), 1) + 0:13.1f}"
        lines.append(f"{name:{width}}  {state:>9}" + is_current * f"{float(rates[j]):7.0%}{cost}")
    if is_current:
        lines.append("Estimated on recent training images. A loss below 0 is a gain.")
    if floors.any():
        lines.append("refit found a shortcut, so the exits that it shut stay shut.")
    elif (thresholds[1:-1] > 1).any():
        lines.append("An exit is shut until training, or calibrate, shows that it loses little.")
    return "\n".join(lines)

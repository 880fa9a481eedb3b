"""Say in a few lines what a model's exits do."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from occamnets.model.ledger import Ledger


def summary(
    names: Sequence[str], thresholds: Tensor, floors: Tensor, ledger: Ledger, pretrained: bool
) -> str:
    if thresholds.is_meta:
        return "The thresholds are on the meta device."
    # Its figures hold for its own thresholds, and not for those that anyone else has set.
    own = ledger.thresholds(pretrained)
    is_current = bool(ledger.steps > 0) and thresholds[1:-1].equal(own[1:-1])
    rates, costs, width = ledger.exit_rates(), ledger.costs(own), max(map(len, [*names, "Exit"]))
    lines = [f"{'Exit':{width}}  Threshold" + is_current * "  Share  Points lost"]
    shut: dict[str, list[str]] = {}  # by the reason
    for j, name in list(enumerate(names))[1:]:
        is_last = j == len(names) - 1
        state = (
            "last" if is_last else "shut" if thresholds[j] > 1 else f"{float(thresholds[j]):.3f}"
        )
        cost = "" if is_last else f"{round(100 * float(costs[j]), 1) + 0:13.1f}"
        lines.append(f"{name:{width}}  {state:>9}" + is_current * f"{float(rates[j]):7.0%}{cost}")
        if state == "shut":
            reason = "refit found a shortcut that it may take" if floors[j] else None
            reason = reason or ledger.why_shut(j, pretrained) or "calibrate or your code shut it"
            shut.setdefault(reason, []).append(name)
    if is_current:
        lines.append("Estimated on recent training images. A loss below 0 is a gain.")
    lines += [f"Shut at {', '.join(exits)}: {reason}." for reason, exits in shut.items()]
    return "\n".join(lines)

"""Choose where to cut a model when the user has not said."""

from __future__ import annotations

from itertools import pairwise

from occamnets.backbone.probe import model_name
from occamnets.backbone.survey import Site, Survey

_COUNT = 4
_MIN_STRIDE = 4  # on a finer map, a head costs as much as a stage
_MIN_COST_GAP = 0.03
# The ends of the resolution stages are kept if they come no later than this.
_LATEST_COSTS = (0.45, 0.7, 0.97, 1.0)


def default_sites(survey: Survey) -> list[Site]:
    """Up to four sites: the ends of the last stages or, if those are lopsided, by cost."""
    blocks = [site for site in survey.blocks() if site.endpoint.cost > 0]
    trunk = [site for site in blocks if site.on_trunk]
    if trunk and trunk[-1].endpoint.cost < blocks[-1].endpoint.cost:  # drop none of the work
        trunk.append(blocks[-1])
    for candidates in (trunk, blocks):
        for choose in (_stage_ends, _evenly_by_cost):
            if _well_spread(sites := choose(_one_per_cost(candidates))):
                return sites
    if len(sites) < 2:
        raise ValueError(
            f"{model_name(survey.model)} has fewer than two blocks that run one after the other "
            "and give a feature map, so there is nowhere to cut it by default. Name the exits, or "
            "group its layers into modules."
        )
    return sites


def _one_per_cost(sites: list[Site]) -> list[Site]:
    """Of a convolution and the norm, activation and pooling after it, the last before pooling."""
    kept: list[Site] = []
    for site in sites:
        if not kept or site.endpoint.cost > kept[-1].endpoint.cost:
            kept.append(site)
        elif site.endpoint.stride == kept[-1].endpoint.stride and site.depth <= kept[-1].depth:
            kept[-1] = site
    return kept


def _stage_ends(sites: list[Site]) -> list[Site]:
    ends = [a for a, b in pairwise(sites) if _MIN_STRIDE <= a.endpoint.stride < b.endpoint.stride]
    return (ends + sites[-1:])[-_COUNT:]


def _evenly_by_cost(sites: list[Site]) -> list[Site]:
    chosen = sites[-1:]
    for position in range(_COUNT - 1, 0, -1):
        earlier = [
            site for site in sites if site.endpoint.cost <= chosen[0].endpoint.cost - _MIN_COST_GAP
        ]
        if earlier:
            # Leave a site for each of the cuts that come before this one.
            room = earlier[position - 1 :] or earlier[-1:]
            chosen.insert(0, _nearest(room, cost=position / _COUNT))
    return chosen


def _nearest(sites: list[Site], cost: float) -> Site:
    def distance(site: Site) -> float:
        too_fine = site.endpoint.stride < _MIN_STRIDE
        return abs(site.endpoint.cost - cost) + 0.15 * too_fine + 0.05 * site.depth

    return min(sites, key=distance)


def _well_spread(sites: list[Site]) -> bool:
    costs = [site.endpoint.cost for site in sites]
    return (
        len(costs) == _COUNT
        and all(cost <= latest for cost, latest in zip(costs, _LATEST_COSTS, strict=True))
        and all(later - earlier >= _MIN_COST_GAP for earlier, later in pairwise(costs))
    )

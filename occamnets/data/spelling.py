"""Clean the names of classes and groups, match those that look alike, and list them."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path

from occamnets.data.samples import Sample, Splits

_SHOWN = 80  # characters of a name, in a list of them
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_LOOKS_BLANK = {"na", "n/a", "#n/a", "nan", "<na>", "null"}


def clean_name(name: str) -> str:
    """Strip a name and normalise its accents, which macOS spells differently in file names."""
    return unicodedata.normalize("NFC", name.strip())


def is_utf8(name: str) -> bool:
    """Whether a name is free of the lone surrogates that stand for bytes which are not UTF-8."""
    return not re.search("[\ud800-\udfff]", name)


def plain_spelling(name: str) -> str:
    """Reduce a name to the spelling that it shares with look-alikes, and with equal whole numbers.

    >>> plain_spelling("sea\\xa0lion"), plain_spelling("2.0"), plain_spelling("2.10")
    ('sea lion', '2', '2.10')
    """
    name = " ".join(_INVISIBLE.sub("", name).split())
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(name)) else name


def spelled_as(classes: Sequence[str], labels: Collection[str]) -> dict[str, str]:
    """Map each label to its spelling in `classes`, or to itself if it is none of them."""
    exact, alike = set(classes), {plain_spelling(name): name for name in classes}
    return {x: x if x in exact else alike.get(plain_spelling(x), x) for x in labels}


def with_one_spelling(splits: Splits, data: Path) -> Splits:
    """Merge names that must mean the same, such as 0 and 0.0, and warn of those that may."""
    used: dict[str, set[str]] = defaultdict(set)
    for sample in chain(*splits.values()):
        for column, value in (("label", sample.label), *sample.cues.items()):
            used[column].add(value)
    joined = {column: _join_spellings(names, column, data) for column, names in used.items()}

    def respelled(sample: Sample) -> Sample:
        return sample._replace(
            label=joined["label"][sample.label],
            group=sample.group and joined["group"][sample.group],
            factors=tuple((name, joined[name][value]) for name, value in sample.factors),
        )

    return {name: list(map(respelled, samples)) for name, samples in splits.items()}


def _join_spellings(names: set[str], column: str, data: Path) -> dict[str, str]:
    def warn(found: Collection[str], effect: str) -> None:
        listed = " and ".join(map(repr, sorted(found)))
        warnings.warn(f"{data} has {listed} under {column!r}, which {effect}.", stacklevel=2)

    same, similar = defaultdict(list), defaultdict(set)
    for name in sorted(names):
        same[plain := plain_spelling(name)].append(name)
        similar[plain.casefold().lstrip("0")].add(plain)
    for spellings in same.values():
        if len(spellings) > 1:
            warn(spellings, "count as one")
    for folded, values in similar.items():
        if len(values) > 1:
            warn(values, "count as different. Spell them alike")
        elif folded in _LOOKS_BLANK:
            warn(values, "counts as a value. Unknown is blank")
    # A name with one spelling keeps it, since saved runs name their classes by it.
    return {name: plain if len(each) > 1 else name for plain, each in same.items() for name in each}


def abridged(names: Sequence[str]) -> str:
    shown = (repr(name[:_SHOWN]) + "..." * (len(name) > _SHOWN) for name in names[:10])
    return ", ".join(shown) + (", ..." if len(names) > 10 else "")

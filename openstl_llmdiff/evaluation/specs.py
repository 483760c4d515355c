"""What each score is called, how it is printed, and which way is better."""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

_WITH_THRESHOLD = re.compile(r"(?P<stem>.+_)(?P<threshold>m|-?[\d.]+)")


@dataclass(frozen=True)
class ScoreSpec:
    """The one statement of a score, which metrics, the choice of weights, tables and the docs all read.

    Attributes:
        name: The score's key in results. A final `*` stands for each threshold, and for `m`, their mean.
        label: Its name in tables, with a `*` where the threshold goes.
        lower_is_better: None if neither way is, as for a bias.
        unit: Empty for a pure number.
        definition: One or two sentences for the docs' table.
        ideal: The best value of a score that is better in neither direction, for plots to mark.
        factor: Tables and plots show the score times this. The label must say so.
        digits: Decimal places in tables.
        in_summary: Whether the main tables have a row for it. Result files hold every score.
        accumulator: The class that computes it, filled in when that class lists this among its `specs`.
    """

    name: str
    label: str
    lower_is_better: bool | None
    unit: str = ""
    definition: str = ""
    ideal: float | None = None
    factor: float = 1
    digits: int = 4
    in_summary: bool = True
    accumulator: type | None = None

    def variant(self, prefix: str, label: str, definition: str, in_summary: bool = True) -> Self:
        """Return the same score of another field, such as the pooled members.

        Args:
            prefix: What the variant's key starts with.
            label: Its label, with `{}` for this score's.
            definition: What the field is.
            in_summary: Whether the main tables have a row for it.
        """
        return replace(
            self,
            name=prefix + self.name,
            label=label.format(self.label),
            definition=definition,
            in_summary=in_summary,
        )

    def format(self, value: float | None, difference: bool = False) -> str:
        """Return a value as tables print it.

        Args:
            value: NaN is an undefined score, and None one that does not apply.
            difference: Whether it is a difference of two scores, which gets a sign and one more digit.
        """
        if value is None:
            return ""
        if math.isnan(value):
            return "undefined"
        shown = self.factor * value
        return f"{shown:+.{self.digits + 1}f}" if difference else f"{shown:.{self.digits}f}"


_SPECS: dict[str, ScoreSpec] = {}


def register_score(spec: ScoreSpec) -> None:
    """Make a score known to `find_spec`. An accumulator's `specs` are registered without this call."""
    _SPECS[spec.name] = spec


def find_spec(key: str) -> ScoreSpec | None:
    """Look up a result's key, such as `crps` or `forecast/pod_16`.

    Returns:
        The score's spec, with the threshold filled into its name and label. None if nobody has stated it.
    """
    name = key.rpartition("/")[2]
    if name in _SPECS:
        return _SPECS[name]
    match = _WITH_THRESHOLD.fullmatch(name)
    spec = _SPECS.get(match["stem"] + "*") if match else None
    if match is None or spec is None:
        return None
    return replace(spec, name=name, label=spec.label.replace("*", match["threshold"].upper()))


def display_spec(key: str) -> ScoreSpec:
    """Return `find_spec(key)`, or for a score that nobody has stated, a spec that is labelled by its key."""
    return find_spec(key) or ScoreSpec(key, key.upper().replace("_", "-"), lower_is_better=None)

"""Replaying an archive through a `Nowcaster`, and scoring it beside persistence and STEPS.

`schedule` chooses the issue times, `replay` scores one, `journal` keeps those that are done on disk, `tally`
sums them up, and `verdict` says what they show. `run.hindcast` puts these together.
"""

from openstl_llmdiff.hindcast.run import hindcast
from openstl_llmdiff.hindcast.verdict import format_hindcast

__all__ = ["format_hindcast", "hindcast"]

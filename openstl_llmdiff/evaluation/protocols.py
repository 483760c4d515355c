"""The rules by which published numbers were scored.

"llmdiff" follows section 4.2 of the paper: an event is a code at or above the threshold, counts are summed
over lead times, the CRPS is empirical, and its pooling windows of 4 and 16 pixels have strides of 2 and 4.

"cascast" follows `utils/metrics.py` of OpenEarthLab/CasCast at 487a68b. Its CRPS is that of a Gaussian with
the members' mean and unbiased standard deviation, and its windows do not overlap. We do not follow that
source in scoring a threshold without events as 0, nor in its "bias", which is (frequency bias / ln 2)².

"flowcast" follows `common/metrics` of b-rbmp/FlowCast at 4c58b28. It has CasCast's CRPS, an event is a code
above the threshold, and threshold scores are the mean of the lead times at which the truth has an event.
Unlike us, that source scores on 0..255, rounds forecasts to float16, counts codes at the threshold in its
FSS, and also averages a lead time that has only false alarms. Its FAR is 1 - `sr`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice

THRESHOLDS = (16, 74, 133, 160, 181, 219)
"""The codes at which work on SEVIR counts events."""


@dataclass(frozen=True)
class Protocol:
    """A set of scoring rules. Each field is a departure from the LLMDiff paper's.

    Attributes:
        strict: An event is a code above the threshold, not one that reaches it.
        averages_leads: Threshold scores are the mean of each lead time's, not those of the summed counts.
        gaussian: CRPS is that of a Gaussian fitted to the members at each pixel.
        tiled: Pooled CRPS has windows that do not overlap.
    """

    strict: bool = False
    averages_leads: bool = False
    gaussian: bool = False
    tiled: bool = False

    def whole_codes(self, codes: Tensor) -> Tensor:
        """Round float codes to uint8 ones that reach a whole threshold exactly where `codes` are an event."""
        if self.strict:
            codes = (codes.ceil() - 1).clamp_(min=0)
        return codes.to(torch.uint8)


PROTOCOLS = {
    "llmdiff": Protocol(),
    # OpenEarthLab/CasCast at 487a68b: utils/metrics.py
    "cascast": Protocol(gaussian=True, tiled=True),
    # b-rbmp/FlowCast at 4c58b28: common/metrics/ and calculate_metrics in common/utils/utils.py
    "flowcast": Protocol(strict=True, averages_leads=True, gaussian=True, tiled=True),
}


def find_protocol(name: str) -> Protocol:
    """Return the protocol of that name, or raise a ConfigError that lists them."""
    require_choice("The protocol", name, PROTOCOLS)
    return PROTOCOLS[name]

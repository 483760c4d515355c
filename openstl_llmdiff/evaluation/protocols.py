"""The rules by which published numbers were scored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from openstl_llmdiff.core.checks import require_choice

THRESHOLDS = (16, 74, 133, 160, 181, 219)


@dataclass(frozen=True)
class Protocol:
    """Each field is a departure from the LLMDiff paper's rules."""

    strict: bool = False
    """An event is a code above the threshold, not one that reaches it."""
    averages_leads: bool = False
    """Threshold scores are the mean of each lead time's, not those of the summed counts."""
    gaussian: bool = False
    """CRPS is that of a Gaussian fitted to the members at each pixel."""
    tiled: bool = False
    """Pooled CRPS has windows that do not overlap."""

    def whole(self, codes: Tensor) -> Tensor:
        """uint8 codes that reach a threshold exactly where `codes` are an event: thresholds are whole."""
        return ((codes.ceil() - 1).clamp_(min=0) if self.strict else codes).to(torch.uint8)


PROTOCOLS = {
    "llmdiff": Protocol(),
    # OpenEarthLab/CasCast at 487a68b: utils/metrics.py
    "cascast": Protocol(gaussian=True, tiled=True),
    # b-rbmp/FlowCast at 4c58b28: common/metrics/ and calculate_metrics in common/utils/utils.py
    "flowcast": Protocol(strict=True, averages_leads=True, gaussian=True, tiled=True),
}


def find_protocol(name: str) -> Protocol:
    require_choice("The protocol", name, PROTOCOLS)
    return PROTOCOLS[name]

"""The one way from radar to an ensemble."""

from openstl_llmdiff.inference.nowcaster import Nowcaster, load

__all__ = ["Nowcaster", "load"]

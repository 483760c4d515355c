"""Files and xarrays to rain on a known grid. Nothing here needs torch."""

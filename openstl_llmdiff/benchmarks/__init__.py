"""Speed measurements against the reference implementation and other peers."""

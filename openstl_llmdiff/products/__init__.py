"""What is derived from an ensemble's members, and the files that it is written to."""

"""The words that all packages share: errors, units, encodings, shapes, seeds, files and settings."""

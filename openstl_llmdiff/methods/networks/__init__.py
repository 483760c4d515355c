"""From the sections of a config to the networks that methods hold."""

"""Cuboid attention in Triton: `launch` makes a `plan`, and starts the `forward` or `backward` kernel."""

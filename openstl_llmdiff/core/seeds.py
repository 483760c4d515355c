"""Random streams named by what they are for, so that none depends on the order of work."""

import hashlib


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed that depends on every part of `name`, and on nothing else."""
    digest = hashlib.blake2b("\0".join(map(str, name)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1

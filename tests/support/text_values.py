"""Generates made-up words and names."""

import string

from tests.support.edge_case_logs import compute_digest


def generate_word(rng, length, letters=string.ascii_lowercase):
    return "".join(rng.choice(list(letters), length))


def generate_name(seed):
    """Return 5 to 8 lowercase letters that depend only on the integer `seed`."""
    letters = (string.ascii_lowercase[byte % 26] for byte in bytes.fromhex(compute_digest(seed)))
    return "".join(letters)[: 5 + seed % 4]

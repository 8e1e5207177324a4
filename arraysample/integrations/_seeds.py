"""Seeds for libraries whose users seed NumPy's global generator."""

import numpy as np


def global_seed() -> int:
    return int(np.random.randint(2**63, dtype=np.uint64))

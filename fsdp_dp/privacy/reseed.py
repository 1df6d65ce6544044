"""Makes the randomness of dropout and augmentation secret.

An added example shifts the random numbers that all later ones get. That is harmless while those are
unpredictable. From a seed that is known, it moves the sum by far more than the bound, and visibly.
"""

import hashlib
import pickle
import random
from typing import Any

import numpy as np
import torch

from fsdp_dp.parallel.ranks import Ranks
from fsdp_dp.privacy.keys import Key


def reseed_generators(key: Key, ranks: Ranks) -> None:
    """Seed the default generators of torch, NumPy and Python from `key`.

    Ranks whose generators were in step stay so, except where the model may compute, as no two
    examples may share a mask. That is every accelerator, since the model may yet move to one, and
    the CPU if it is there now.
    """

    def seed_after(*state: Any) -> int:
        digest = hashlib.sha256(pickle.dumps(state)).hexdigest()
        return int.from_bytes(key.derive(digest).secret)

    random.seed(seed_after(random.random()))
    np.random.seed(np.frombuffer(seed_after(np.random.rand()).to_bytes(32), np.uint32))
    on_cpu, drawn = ranks.device.type == "cpu", int(torch.randint(2**62, (), device="cpu"))
    # This seeds all accelerators, and starts none: an unused one gets its seed on first use.
    torch.manual_seed(seed_after(drawn, "accelerator", ranks.index) % 2**64)
    torch.default_generator.manual_seed(seed_after(drawn, ranks.index if on_cpu else 0) % 2**64)

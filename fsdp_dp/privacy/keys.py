"""The engine's secret key, the keys derived from it, and the keystream that they give."""

import hashlib
import hmac
import os
import struct

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms

BLOCK_BYTES = 64


class Key:
    """256 secret bits. Whoever holds or guesses them can subtract the noise."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret

    @classmethod
    def from_system(cls) -> "Key":
        return cls(os.urandom(32))

    @classmethod
    def from_seed(cls, seed: int) -> "Key":
        return cls(hashlib.sha256(f"fsdp_dp seed {seed}".encode()).digest())

    @classmethod
    def from_generator(cls, generator: torch.Generator) -> "Key":
        drawn = torch.randint(256, (32,), generator=generator, device=generator.device)
        return cls(bytes(drawn.tolist()))

    def derive(self, purpose: str) -> "Key":
        """Return a key that tells nothing about this one or about those of other purposes."""
        return Key(hmac.digest(self.secret, purpose.encode(), "sha256"))

    def stream(self, counter: int, first_block: int = 0) -> CipherContext:
        """Open ChaCha20's stream number `counter`; encrypting zeros reads it."""
        nonce = struct.pack("<QQ", first_block, counter)
        return Cipher(algorithms.ChaCha20(self.secret, nonce), mode=None).encryptor()

    def __repr__(self) -> str:
        return "Key(<secret>)"

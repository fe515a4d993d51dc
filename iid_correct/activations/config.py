"""Settings of activation collection."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class CacheConfig:
    """The size and storage of a cached sample.

    Attributes:
        min_image_count: Lower bound on the sample size. It takes precedence over `max_bytes`.
        max_image_count: Upper bound on the sample size.
        max_bytes: Memory budget for pixels and activations.
        device: Where activations are stored.
        dtype: Their storage type. float16 overflows in some transformers, and bfloat16 does not.
    """

    min_image_count: int = 16
    max_image_count: int = 512
    max_bytes: float = 2.5e9
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16


DEFAULT_CACHE_CONFIG = CacheConfig()

import numpy as np

from nuclens.core.parallel import map_in_threads
from nuclens.simulation.random_fields import sample_smooth_noise


def test_smooth_noise_is_deterministic_under_concurrency():
    def sample_noise(seed):
        return sample_smooth_noise(np.random.default_rng(seed), (352, 352), 6 + seed / 3)

    seeds = range(150)
    concurrent_results = list(map_in_threads(sample_noise, seeds, 3))
    assert all(map(np.array_equal, map(sample_noise, seeds), concurrent_results, strict=True))

"""`python -m nuclens.training DATA OUTPUT` retrains the built-in networks."""

import logging

import cyclopts
import torch

from nuclens.core.parallel import count_cores
from nuclens.training.builtin_networks import rebuild_networks

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    torch.set_num_threads(min(torch.get_num_threads(), count_cores()))  # torch ignores a cgroup's CPU quota.
    cyclopts.run(rebuild_networks)

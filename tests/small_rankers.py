"""Cheap ranker training, for tests whose subject is not the ranker's capacity."""

from contextlib import contextmanager
from functools import partial

import pytest

from hybridrec_core.ranking import mlp


@contextmanager
def use_small_rankers(step_count=150):
    """Within the block, train each ranker as one network, for at most `step_count` steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlp, "ENSEMBLE_SIZE", 1)
        patch.setattr(mlp, "train_network", partial(mlp.train_network, max_steps=step_count))
        yield

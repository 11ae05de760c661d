"""The quantized table of users' topics."""

import numpy as np

from hybridrec.serve.user_topics import UserTopicTable


def test_products_are_close_to_those_of_the_exact_weights():
    rng = np.random.default_rng(0)
    weights = (rng.dirichlet(np.full(64, 0.1), 500) * rng.uniform(1, 3, (500, 1))).astype(np.float32)
    vector = rng.dirichlet(np.full(64, 0.3))
    table = UserTopicTable()
    table.set_rows(np.arange(300), weights[200:])
    table.set_rows(np.arange(500), weights)
    table.clear_row(7)
    weights[7] = 0
    np.testing.assert_allclose(table.compute_products(vector), weights @ vector, rtol=0.05)

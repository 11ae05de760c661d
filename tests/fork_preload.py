"""What the fork server runs once: it imports the package, and loads the kernels. It starts no thread."""

import gc

import fork_server  # noqa: F401
import hybridrec.worker  # noqa: F401
from hybridrec_core import Options, fit
from hybridrec_core.ranking.pipeline import RankingRequest, recommend_items
from hybridrec_core.ranking.state import ServingState
from synthetic import make_purchases, make_shop

shop = make_shop(make_purchases(8))
model = fit(shop, Options(tastes=2, sweeps=3, threads=1))
recommend_items(ServingState.from_model(model), shop.histories, RankingRequest())
gc.freeze()

"""Models, ranking and evaluation: columns in, columns out, and no servers.

shop = Shop.of(users, items)
lists = recommend(fit(shop), shop)
"""

lazy from hybridrec_core.data.dataset import Item, Shop
lazy from hybridrec_core.errors import InvalidInputError
lazy from hybridrec_core.evaluation.holdout import ModelMetrics, evaluate_model
lazy from hybridrec_core.options import Options
lazy from hybridrec_core.ranking.batch import find_similar_items, recommend
lazy from hybridrec_core.ranking.model import Model
lazy from hybridrec_core.snapshot.files import load_model, save_model
lazy from hybridrec_core.training.fit import fit

__all__ = [
    "InvalidInputError",
    "Item",
    "Model",
    "ModelMetrics",
    "Options",
    "Shop",
    "evaluate_model",
    "find_similar_items",
    "fit",
    "load_model",
    "recommend",
    "save_model",
]

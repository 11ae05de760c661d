"""The validation gate: a new model must not be clearly worse than the latest one.

The latest purchases of some users are held out from a candidate, so that neither model has been trained on
them, and both are scored on them. If the candidate passes, the model to publish is fitted with them.
"""

from collections.abc import Sequence

import numpy as np

from hybridrec.domain.responses import Quality
from hybridrec.store.records import HistoryDecoder
from hybridrec.train.histories import HistoryReplica, HistorySplit
from hybridrec_core.data.dataset import Item
from hybridrec_core.data.splits import HoldoutSet
from hybridrec_core.numeric.partitions import Partitions
from hybridrec_core.ranking.metrics import evaluate_ndcg
from hybridrec_core.ranking.model import Model

MIN_HOLDOUT_USERS = 50
MAX_HOLDOUT_USERS = 1000
NDCG_TOLERANCE = 0.1  # the fraction of NDCG that a model may lose, beyond two standard errors
MAX_REJECTIONS = 3  # in a row; after that, the data is taken to have changed


class ValidationGate:
    """Compares each new model with its predecessor.

    Attributes:
        holdout: The split history of each user whose latest events the next fit must not see.
        rejection_count: The models rejected since the last one that was published.
    """

    def __init__(self) -> None:
        self.holdout: dict[str, HistorySplit] = {}
        self.rejection_count = 0

    def select_holdout(self, replicas: Partitions[HistoryReplica], *, enabled: bool) -> None:
        """Choose `holdout` in each of `replicas`. It is empty unless `enabled`."""
        min_users = MIN_HOLDOUT_USERS // len(replicas)
        max_users = MAX_HOLDOUT_USERS // len(replicas) if enabled else 0
        holdouts = replicas.map_collect(HistoryReplica.select_holdout, min_users, max_users)
        self.holdout = {user: split for holdout in holdouts for user, split in holdout.items()}

    def validate_model(
        self, model: Model, previous: Model, decoder: HistoryDecoder, items: Sequence[Item]
    ) -> tuple[Quality, str | None]:
        """Score `model` and `previous` on `holdout`, and count a rejection.

        Args:
            decoder: Maps stored histories to the rows of `model`.
            items: The catalogue, in the order of those rows.

        Returns:
            Both models' NDCG@10, and the reason to reject `model` if there is one.
        """
        holdout = HoldoutSet(
            inputs=decoder.decode_histories([split.trained for split in self.holdout.values()]),
            targets=decoder.decode_histories([split.held_out for split in self.holdout.values()]),
            eligible=np.ones(len(model.item_ids), bool),
        ).select_scorable()
        if len(holdout) < 2:
            return Quality(users=len(holdout), ndcg=0, current_ndcg=0), None
        new_scores = evaluate_ndcg(model, holdout)
        old_scores = evaluate_ndcg(previous.add_items(items[len(previous.item_ids) :]), holdout)
        quality = Quality(
            users=len(holdout), ndcg=float(new_scores.mean()), current_ndcg=float(old_scores.mean())
        )
        shortfalls = (1 - NDCG_TOLERANCE) * old_scores - new_scores
        standard_error = shortfalls.std() / len(holdout) ** 0.5
        if shortfalls.mean() <= 2 * standard_error or self.rejection_count >= MAX_REJECTIONS:
            return quality, None
        self.rejection_count += 1
        return quality, (
            f"its NDCG@10 is {quality.ndcg:.3f} against the current model's {quality.current_ndcg:.3f} "
            f"(rejection {self.rejection_count} of at most {MAX_REJECTIONS})"
        )

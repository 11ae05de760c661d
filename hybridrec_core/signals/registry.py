"""The signals of each model kind.

To add a signal, write its module, list its class here, and add its struct to `snapshot/schema.py`.
"""

from hybridrec_core.options import ModelKind
from hybridrec_core.signals.als import AlsSignal
from hybridrec_core.signals.base import Signal
from hybridrec_core.signals.content_knn import ContentKnnSignal
from hybridrec_core.signals.content_match import GroupMatchSignal, TermMatchSignal
from hybridrec_core.signals.content_ridge import ContentRidgeSignal
from hybridrec_core.signals.cooccurrence import CooccurrenceSignal, TransitionSignal
from hybridrec_core.signals.ease import EaseSignal
from hybridrec_core.signals.novelty import NoveltySignal
from hybridrec_core.signals.popularity import PopularitySignal
from hybridrec_core.signals.repurchase import RepurchaseSignal
from hybridrec_core.signals.sequence.signal import SequenceSignal
from hybridrec_core.signals.svd import SvdSignal
from hybridrec_core.signals.topic_models import PlsiSignal, RelevanceSignal

# In fitting order: a signal comes after those that it `requires`.
SIGNAL_TYPES: dict[ModelKind, tuple[type[Signal], ...]] = {
    "hybrid": (
        PopularitySignal,
        RelevanceSignal,
        PlsiSignal,
        AlsSignal,
        SvdSignal,
        EaseSignal,
        CooccurrenceSignal,
        TransitionSignal,
        TermMatchSignal,
        GroupMatchSignal,
        ContentKnnSignal,
        ContentRidgeSignal,
        RepurchaseSignal,
        NoveltySignal,
        SequenceSignal,
    ),
    "relevance": (PopularitySignal, RelevanceSignal),
    "plsi": (PopularitySignal, PlsiSignal),
}

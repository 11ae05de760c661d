"""Fitting a model, from scratch or by a refresh.

A full fit of the hybrid model fits its signals to each holdout fold, trains the rankers on the held-out
events, and then fits the signals to all the data.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from hybridrec_core.data.content import ContentEncoder
from hybridrec_core.data.dataset import Shop
from hybridrec_core.data.partitioned import PartitionedShop
from hybridrec_core.data.profiles import MAX_WEIGHTED_ITEMS, RECENT_ITEM_COUNT
from hybridrec_core.data.splits import FOLD_COUNT, generate_folds
from hybridrec_core.options import Options
from hybridrec_core.ranking.metrics import evaluate_ndcg
from hybridrec_core.ranking.model import Model, build_item_rows
from hybridrec_core.ranking.ranker import Objective
from hybridrec_core.signals.base import SignalSet
from hybridrec_core.signals.context import FitContext, ProgressCallback
from hybridrec_core.signals.registry import SIGNAL_TYPES
from hybridrec_core.snapshot.quantization import quantize_model
from hybridrec_core.training.examples import (
    FoldExamples,
    build_fold_examples,
    has_holdout_gain,
    select_holdouts,
    train_rankers,
    train_validation_ranker,
)
from hybridrec_core.training.exploration import ExplorationPolicy, fit_exploration
from hybridrec_core.training.refresh import refresh_model
from hybridrec_core.training.signals import (
    WarmStarts,
    build_prior_ranker,
    fit_signals,
    get_sweep_budget,
    select_signal_types,
)
from hybridrec_core.training.spool import Spool

MAX_VALIDATION_QUERIES = 1000
RETRIAL_GROWTH_FACTOR = 2  # of the events, after which a rejected optional signal is tried again
DEFAULT_EXPLORATION = ExplorationPolicy()


def fit(
    shop: Shop | PartitionedShop,
    options: Options | None = None,
    *,
    previous: Model | None = None,
    thorough: bool = False,
    full: bool = False,
    repeats: bool | None = None,
    unseen: bool | None = None,
    exploration: ExplorationPolicy = DEFAULT_EXPLORATION,
    progress: ProgressCallback = lambda _: None,
) -> Model:
    """Fit a model to `shop`.

    Args:
        shop: the items and the users' histories.
        options: by default `Options()`.
        previous: a model to refresh; it is not modified. A full fit runs instead unless it has the same
            options, its items are a prefix of the shop's, and its drift stays below `MAX_DRIFT`.
        thorough: make a refresh recompute every item, and keep no count from events that are gone.
        full: run a full fit in any case. It only takes from `previous` which signals showed no gain, and
            the exposure of new items.
        repeats: True or False if only lists with, or only without, repeats will be requested, which
            saves training the other ranker.
        unseen: the same for lists of unseen items.
        exploration: how many list slots new items may get beyond what their scores earn.
        progress: called with the name of each step; it may raise to abort the fit.

    Raises:
        InvalidInputError: if the items' feature vectors differ in length.
    """
    dataset = PartitionedShop.from_shop(shop)
    options = options or Options()
    with threadpool_limits(1):  # BLAS threads would compete with `options.threads`
        model = None
        if previous and not full:
            model = refresh_model(previous, dataset, options, thorough, progress)
        if not model:
            rejected_signals = {
                name: event_count
                for name, event_count in (previous.rejected_signals if previous else {}).items()
                if dataset.event_count < RETRIAL_GROWTH_FACTOR * event_count
            }
            model = _FullFit.start(dataset, options, progress).fit_model(rejected_signals, repeats, unseen)
        if options.model == "hybrid":  # a topic model alone is small, and its scores are its probabilities
            model = quantize_model(model)
        progress("matching new items to users")
        return replace(
            model,
            exploration=fit_exploration(model, dataset, exploration, options.seed, previous),
            latest_event_time=dataset.latest_time,
            launch_times=dataset.launch_times,
            return_only_ids=sorted(shop.return_only_ids) if isinstance(shop, Shop) else (),
        )


@dataclass(frozen=True)
class _FullFit:
    """The steps of one full fit."""

    encoder: ContentEncoder
    context: FitContext  # of the whole dataset and the whole sweep budget

    @classmethod
    def start(cls, dataset: PartitionedShop, options: Options, progress: ProgressCallback) -> _FullFit:
        """Encode the catalogue of `dataset`."""
        progress("encoding the catalogue")
        encoder = ContentEncoder.fit(dataset, options)
        context = FitContext(
            dataset=dataset,
            content=encoder.encode_items(dataset.items),
            options=options,
            sweep_count=get_sweep_budget(options),
            is_stale=np.ones(len(dataset.items), bool),
            previous_weight=0,
            progress=progress,
        )
        return cls(encoder, context)

    def fit_model(
        self, rejected_signals: Mapping[str, int], repeats: bool | None, unseen: bool | None
    ) -> Model:
        """Fit every applicable signal but the `rejected_signals`, and the rankers that the flags need."""
        context = self.context
        options = context.options
        registered = [kind for kind in SIGNAL_TYPES[options.model] if kind.name not in rejected_signals]
        warm_starts: WarmStarts = dict.fromkeys(select_signal_types(context, registered))
        if options.model != "hybrid" or not context.dataset.event_count:
            return self._fit_with_prior_ranker(context.dataset, context.sweep_count, warm_starts)

        fold_sweeps = context.sweep_count // (FOLD_COUNT + 1)
        with closing(Spool[FoldExamples]()) as earlier_examples:
            for fold in generate_folds(context.dataset, options.seed):
                context.dataset.release_caches()
                model = self._fit_with_prior_ranker(fold.train, fold_sweeps, warm_starts)
                holdouts = select_holdouts(fold, repeats, unseen)
                cold_holdout = fold.cold_holdout
                validation = (
                    fold.unseen_holdout if unseen else replace(fold.warm_holdout, repeats=bool(repeats))
                )
                validation = validation.select_scorable(MAX_VALIDATION_QUERIES)
                del fold  # frees its copy of the events
                context.progress("building ranker examples")
                examples = build_fold_examples(model, holdouts, cold_holdout, options)
                if not earlier_examples:
                    model, examples = self._drop_useless_signals(model, examples)
                    rejected_signals = {**rejected_signals, **model.rejected_signals}
                warm_starts = {
                    type(signal): signal if signal.is_iterative else None for signal in model.signals
                }
                if len(earlier_examples) < FOLD_COUNT - 1:
                    earlier_examples.append_value(examples)
                    del model, examples  # before the next fold's are built
            fold_examples = [*earlier_examples.read_values(), examples]
        context.progress("training the rankers")
        prior = build_prior_ranker(model.signals, options)
        rankers = train_rankers(prior, fold_examples, options)
        # `rankers` were trained on the queries of `validation`, so their own score would be in-sample.
        validation_ranker = train_validation_ranker(prior, fold_examples, validation, options.seed)
        ndcg = evaluate_ndcg(replace(model, rankers={Objective.NEW_ITEMS: validation_ranker}), validation)
        del model, examples, fold_examples
        sweep_count = context.sweep_count - fold_sweeps * FOLD_COUNT
        return replace(
            self._fit_with_prior_ranker(context.dataset, sweep_count, warm_starts),
            rankers=rankers,
            ndcg=round(float(ndcg.mean()), 4) if len(ndcg) else None,
            rejected_signals=rejected_signals,
        )

    def _drop_useless_signals(self, model: Model, examples: FoldExamples) -> tuple[Model, FoldExamples]:
        """Remove each optional signal whose features improve no objective, and record its rejection."""
        options = self.context.options
        for signal in [extractor for extractor in model.signals.feature_slices if extractor.is_optional]:
            self.context.progress(f"testing {signal.name}")
            features = model.signals.feature_slices[signal]
            prior = build_prior_ranker(model.signals, options)
            if not any(
                has_holdout_gain(prior, warm, features, options.seed) for warm in examples.warm.values()
            ):
                examples = examples.delete_features(features)
                model = replace(
                    model,
                    signals=SignalSet(tuple(other for other in model.signals if other is not signal)),
                    rejected_signals={
                        **model.rejected_signals,
                        signal.name: self.context.dataset.event_count,
                    },
                )
        return model, examples

    def _fit_with_prior_ranker(
        self, dataset: PartitionedShop, sweep_count: int, warm_starts: WarmStarts
    ) -> Model:
        """Fit the signals of `warm_starts` to `dataset`, and rank by their `prior_weights`."""
        context = replace(self.context, dataset=dataset, sweep_count=sweep_count)
        signals = fit_signals(context, warm_starts)
        item_ids = [item.id for item in dataset.items]
        return Model(
            item_ids=item_ids,
            item_rows=build_item_rows(item_ids),
            buyer_counts=dataset.buyer_counts,
            encoder=self.encoder,
            content=context.content,
            signals=signals,
            rankers={Objective.NEW_ITEMS: build_prior_ranker(signals, context.options)},
            recent_item_count=RECENT_ITEM_COUNT if context.options.model == "hybrid" else MAX_WEIGHTED_ITEMS,
            options_identity=context.options.identity,
            event_count=dataset.event_count,
            recomputed_buyer_counts=dataset.buyer_counts,
        )

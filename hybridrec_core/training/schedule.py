"""When a full fit is worth its cost, before drift forces one."""

from hybridrec_core.ranking.model import Model

DAY_SECONDS = 86_400
MIN_INTERVAL_SECONDS = DAY_SECONDS
MAX_INTERVAL_SECONDS = 14 * DAY_SECONDS
MIN_DRIFT = 0.04  # for a full fit before `MAX_INTERVAL_SECONDS`
MAX_TIME_SHARE = 0.05  # of all time that scheduled full fits may take


def is_full_fit_due(model: Model, now_seconds: float) -> bool:
    """Return whether the training after `model`, at the epoch time `now_seconds`, should be a full fit."""
    elapsed_seconds = now_seconds - model.full_fit_time_seconds
    if elapsed_seconds < max(MIN_INTERVAL_SECONDS, model.full_fit_duration_seconds / MAX_TIME_SHARE):
        return False
    return model.drift >= MIN_DRIFT or (model.drift > 0 and elapsed_seconds >= MAX_INTERVAL_SECONDS)

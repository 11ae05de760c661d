"""Write a simulated long-tailed data set, with 15 purchases per user and 150 per item on average."""

from pathlib import Path

import numpy as np
import polars as pl

import data

PURCHASES_PER_USER = 15
PURCHASES_PER_ITEM = 150
ITEMS_PER_THEME = 200
THEMES_PER_USER = 3
PREFERRED_THEME_PROBABILITY = 0.8
TAGS_PER_ITEM = 4
START_TIMESTAMP_SECONDS = 1_700_000_000
YEAR_SECONDS = 365 * 86_400


def sample_power_law(value_count: int, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `sample_count` integers n below `value_count`, sampled with weight (n + 3) ** -0.9."""
    weights = (np.arange(value_count) + 3.0) ** -0.9
    return rng.choice(value_count, sample_count, p=weights / weights.sum())


def simulate_purchases(purchase_count: int, theme_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return one year of purchases, in which every user has at least one."""
    user_count = purchase_count // PURCHASES_PER_USER
    activity = rng.lognormal(0, 1, user_count)
    repeat_buyers = rng.choice(user_count, purchase_count - user_count, p=activity / activity.sum())
    users = rng.permutation(np.append(np.arange(user_count), repeat_buyers))
    user_themes = sample_power_law(theme_count, THEMES_PER_USER * user_count, rng).reshape(user_count, -1)
    preferred_themes = user_themes[users, rng.integers(THEMES_PER_USER, size=purchase_count)]
    is_preferred = rng.random(purchase_count) < PREFERRED_THEME_PROBABILITY
    themes = np.where(is_preferred, preferred_themes, sample_power_law(theme_count, purchase_count, rng))
    items = themes * ITEMS_PER_THEME + sample_power_law(ITEMS_PER_THEME, purchase_count, rng)
    timestamps = START_TIMESTAMP_SECONDS + np.arange(purchase_count) * YEAR_SECONDS // purchase_count
    return pl.DataFrame({"user": users, "item": items, "timestamp": timestamps})


def simulate_tags(theme_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return tags drawn from 25 words per theme, which overlap with those of adjacent themes."""
    items = np.repeat(np.arange(theme_count * ITEMS_PER_THEME), TAGS_PER_ITEM)
    words = items // ITEMS_PER_THEME * 10 + rng.integers(25, size=len(items))
    return pl.DataFrame({"item": items, "tag": [f"w{word}" for word in words]})


def write_dataset(directory: Path, purchase_count: int) -> None:
    """Write purchases.csv and tags.csv to `directory`, creating it if necessary."""
    rng = np.random.default_rng(0)
    theme_count = max(purchase_count // PURCHASES_PER_ITEM // ITEMS_PER_THEME, 1)
    directory.mkdir(parents=True, exist_ok=True)
    simulate_purchases(purchase_count, theme_count, rng).write_csv(directory / "purchases.csv")
    simulate_tags(theme_count, rng).write_csv(directory / "tags.csv")


if __name__ == "__main__":
    parser = data.create_parser(__doc__)
    parser.add_argument("purchases", type=int)
    arguments = parser.parse_args()
    write_dataset(arguments.directory, arguments.purchases)

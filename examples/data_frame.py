"""The core alone, on a data frame: no Kafka and no Redis. pandas works the same way."""

import polars as pl

from hybridrec_core import Item, Shop, fit, recommend

purchases = pl.DataFrame(
    {
        "user": ["ada", "ada", "bo", "bo", "bo", "cy", "cy"],
        "item": ["tea", "teapot", "tea", "teapot", "cups", "saw", "nails"],
    }
)
catalogue = [Item("saw", tags={"tools": 1}), Item("hammer", tags={"tools": 1})]

shop = Shop.of(purchases["user"], purchases["item"], catalogue=catalogue)
print(pl.DataFrame(recommend(fit(shop), shop, top=1)).write_csv())

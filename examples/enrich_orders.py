"""Add suggestions to each order of a stream, ranked in process. Run: python enrich_orders.py worker

An order on the topic example.orders is JSON such as {"customer": "ada", "skus": ["tea"]}.
"""

import logging
from collections.abc import AsyncIterable
from typing import Any

import faust

import hybridrec

settings = hybridrec.Settings()
app = faust.App(f"{settings.name}-orders", broker=f"kafka://{settings.kafka}")
app.boot_strategy.enable_web = False  # Faust's own server would take port 6066, on every address
plugin = hybridrec.mount(app, settings)

# Faust creates a missing `internal` topic when an agent subscribes to it, or on `maybe_declare`.
orders_topic = app.topic("example.orders", value_serializer="json", partitions=1, internal=True)
enriched_topic = app.topic("example.enriched-orders", value_serializer="json", partitions=1, internal=True)


async def find_suggestions(order: dict[str, Any]) -> list[str]:
    """Return three items to go with `order`; none if the request fails, so that the order is not lost."""
    try:
        recommendations = await plugin.recommend(order.get("customer"), items=order.get("skus", []), top=3)
    except hybridrec.Problem as problem:
        logging.warning("no suggestions: %s", problem)
        return []
    return [scored.item for scored in recommendations.items]


@app.agent(orders_topic)
async def enrich_orders(orders: AsyncIterable[dict[str, Any]]) -> None:
    await enriched_topic.maybe_declare()
    async for order in orders:
        await enriched_topic.send(value=order | {"suggestions": await find_suggestions(order)})


if __name__ == "__main__":
    app.main()

"""The idiomatic Faust app: `take(1000)` and a Redis pipeline, with one increment for each event."""

import os
from typing import Any

import faust
import redis.asyncio


class Purchase(faust.Record):
    user: str
    item: str


name_prefix = os.environ["HYBRIDREC_NAME"]
app = faust.App(
    f"{name_prefix}-peer",
    broker=f"kafka://{os.environ['HYBRIDREC_KAFKA']}",
    web_enabled=False,
    stream_buffer_maxsize=32768,
)
redis_client = redis.asyncio.from_url(os.environ["HYBRIDREC_REDIS"])


@app.agent(app.topic(f"{name_prefix}.purchases", value_type=Purchase))
async def count_purchases(purchases: Any) -> None:
    async for batch in purchases.take(1000, within=0.1):
        pipeline = redis_client.pipeline(transaction=False)
        for purchase in batch:
            pipeline.hincrby(f"{name_prefix}-peer:{purchase.user}", purchase.item)
        await pipeline.incrby("peer-count", len(batch)).execute()


if __name__ == "__main__":
    app.main()

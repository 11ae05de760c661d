"""Quix Streams with a batching sink and a Redis pipeline, with one increment for each event."""

import os

import redis
from quixstreams import Application
from quixstreams.sinks import BatchingSink, SinkBatch

name_prefix = os.environ["HYBRIDREC_NAME"]
redis_client = redis.from_url(os.environ["HYBRIDREC_REDIS"])


class RedisCountSink(BatchingSink):
    def write(self, batch: SinkBatch) -> None:
        pipeline = redis_client.pipeline(transaction=False)
        for record in batch:
            pipeline.hincrby(f"{name_prefix}-peer:{record.value['user']}", record.value["item"])
        pipeline.incrby("peer-count", batch.size).execute()


app = Application(
    os.environ["HYBRIDREC_KAFKA"],
    consumer_group=f"{name_prefix}-quix",
    auto_offset_reset="earliest",
    commit_every=10_000,
    commit_interval=0.5,
)
app.dataframe(app.topic(f"{name_prefix}.purchases")).sink(RedisCountSink())
app.run()

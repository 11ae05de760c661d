"""Produces a CSV file of purchases to a topic, with `csv` and confluent-kafka in a loop."""

import csv
import json
import os
import sys
from pathlib import Path

from confluent_kafka import Producer

topic = f"{os.environ['HYBRIDREC_NAME']}.purchases"
producer = Producer(
    {
        "bootstrap.servers": os.environ["HYBRIDREC_KAFKA"],
        "enable.idempotence": True,
        "linger.ms": 50,
        "batch.num.messages": 100_000,
        "queue.buffering.max.messages": 0,
    }
)
with Path(sys.argv[1]).open(newline="") as file:
    for row in csv.DictReader(file):
        producer.produce(topic, json.dumps(row))
sys.exit(producer.flush(60))

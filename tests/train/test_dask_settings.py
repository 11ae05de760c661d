"""What the trainer sends to Dask workers."""

import pickle
from types import SimpleNamespace

from hybridrec import Settings
from hybridrec.train.trainer import Trainer
from hybridrec_core.numeric.partitions import Partitions


class RecordingPartitions(Partitions):
    def map_partitions(self, function, *arguments):
        return pickle.dumps((function, arguments))


def test_history_replicas_get_no_secret_but_the_redis_url(monkeypatch):
    for name in ("api_key", "read_key", "kafka_password", "kafka_key_password"):
        monkeypatch.setenv(f"HYBRIDREC_{name.upper()}", "other-secret")
    settings = Settings(
        redis="redis://:redis-secret@127.0.0.1", schema_registry="http://a:other-secret@127.0.0.1"
    )
    trainer = SimpleNamespace(_settings=settings, _store=SimpleNamespace(shards=range(4)))
    payload = Trainer._create_history_replicas(trainer, RecordingPartitions([None]))
    assert b"redis-secret" in payload
    assert b"other-secret" not in payload

# docs/runbook.md gives each alert's cause and remedy.
groups:
- name: hybridrec
  rules:
  - alert: HybridrecNoWorker
    expr: absent(up{job="hybridrec"} == 1)
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: No worker responds.
  - alert: HybridrecServerUnreachable
    expr: max by (server) (hybridrec_reachable) == 0
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: No worker can reach the server.
  - alert: HybridrecAgentStuck
    expr: max by (agent) (hybridrec_agent_stuck) == 1
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: An agent has stopped sending heartbeats.
  - alert: HybridrecAgentFailing
    expr: max by (agent) (hybridrec_agent_failing) == 1
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: An agent fails repeatedly.
  - alert: HybridrecIngestStopped
    expr: max(hybridrec_ingest_stopped) == 1
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: Events are not being ingested.
  - alert: HybridrecPartitionStuck
    expr: max by (topic) (hybridrec_stuck_partitions) > 0
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: A hanging transaction holds back read_committed consumers.
  - alert: HybridrecFallingBehind
    expr: max(hybridrec_lag_records) > 1000 and max(delta(hybridrec_lag_records[10m])) >= 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Lag is high and not shrinking.
  - alert: HybridrecListsLate
    expr: max(hybridrec_lists_owed) > 1000
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Many list updates are pending.
  - alert: HybridrecDeadLetters
    expr: max by (code) (increase(hybridrec_dead_letters_total[1h])) > 0
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: Records were sent to the dead-letter topic.
  - alert: HybridrecRedisNearlyFull
    expr: max(hybridrec_redis_bytes / (hybridrec_redis_limit_bytes > 0)) > 0.85
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Redis is near its memory limit.
  - alert: HybridrecModelStale
    expr: time() - max(hybridrec_model_timestamp_seconds) > 6 * 3600 and max(delta(hybridrec_purchases[30m]))
      > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The model is hours old though purchases arrive.
  - alert: HybridrecWorseThanPopular
    expr: max(increase(hybridrec_hits_total[1d])) < max(increase(hybridrec_popular_hits_total[1d])) and
      max(increase(hybridrec_judged_total[1d])) > 1000
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The hit rate is below that of the popular list.

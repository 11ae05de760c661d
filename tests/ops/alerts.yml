# Rule tests for promtool: each alert is inactive at first, and fires once its condition has persisted.
rule_files: [../../deploy/prometheus/rules.yml]
tests:
- interval: 1m
  input_series:
  - {series: 'up{job="hybridrec"}', values: 1x9 0x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecNoWorker
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecNoWorker
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: No worker responds.}
- interval: 1m
  input_series:
  - {series: 'hybridrec_reachable{server="redis"}', values: 1x9 0x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecServerUnreachable
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecServerUnreachable
    exp_alerts:
    - exp_labels: {severity: critical, server: redis}
      exp_annotations: {summary: No worker can reach the server.}
- interval: 1m
  input_series:
  - {series: 'hybridrec_agent_stuck{agent="serve"}', values: 0x9 1x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecAgentStuck
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecAgentStuck
    exp_alerts:
    - exp_labels: {severity: critical, agent: serve}
      exp_annotations: {summary: An agent has stopped sending heartbeats.}
- interval: 1m
  input_series:
  - {series: 'hybridrec_agent_failing{agent="train"}', values: 0x9 1x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecAgentFailing
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecAgentFailing
    exp_alerts:
    - exp_labels: {severity: critical, agent: train}
      exp_annotations: {summary: An agent fails repeatedly.}
- interval: 1m
  input_series:
  - {series: hybridrec_lag_records, values: 0x9 2000+500x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecFallingBehind
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecFallingBehind
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: Lag is high and not shrinking.}
- interval: 1m
  input_series:
  - {series: hybridrec_lists_owed, values: 5x9 5000x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecListsLate
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecListsLate
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: Many list updates are pending.}
- interval: 1m
  input_series:
  - {series: 'hybridrec_dead_letters_total{code="invalid"}', values: 0x9 3x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecDeadLetters
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecDeadLetters
    exp_alerts:
    - exp_labels: {severity: warning, code: invalid}
      exp_annotations: {summary: Records were sent to the dead-letter topic.}
- interval: 1m
  input_series:
  - {series: hybridrec_redis_bytes, values: 50x9 90x50}
  - {series: hybridrec_redis_limit_bytes, values: 100x60}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecRedisNearlyFull
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecRedisNearlyFull
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: Redis is near its memory limit.}
- interval: 1m
  input_series:
  - {series: hybridrec_model_timestamp_seconds, values: -21000x60}
  - {series: hybridrec_purchases, values: 0+10x60}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecModelStale
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecModelStale
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: The model is hours old though purchases arrive.}
- interval: 1m
  input_series:
  - {series: hybridrec_hits_total, values: 0+5x60}
  - {series: hybridrec_popular_hits_total, values: 0+9x60}
  - {series: hybridrec_judged_total, values: 0+100x60}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecWorseThanPopular
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecWorseThanPopular
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: The hit rate is below that of the popular list.}
- interval: 1m
  input_series:
  - {series: hybridrec_ingest_stopped, values: 0x9 1x50}
  alert_rule_test:
  - eval_time: 9m
    alertname: HybridrecIngestStopped
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecIngestStopped
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations: {summary: Events are not being ingested.}
- interval: 1m
  input_series:
  - {series: 'hybridrec_stuck_partitions{topic="hybridrec.recommendations"}', values: 0x4 1 0x3 3x50}
  - {series: 'hybridrec_stuck_partitions{topic="hybridrec.cold-start"}', values: 0x60}
  alert_rule_test:
  - eval_time: 5m  # a worker ends this one in time
    alertname: HybridrecPartitionStuck
    exp_alerts: []
  - eval_time: 45m
    alertname: HybridrecPartitionStuck
    exp_alerts:
    - exp_labels: {severity: critical, topic: hybridrec.recommendations}
      exp_annotations: {summary: A hanging transaction holds back read_committed consumers.}

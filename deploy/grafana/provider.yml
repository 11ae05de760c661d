apiVersion: 1
providers:
  - { name: hybridrec, type: file, options: { path: /etc/grafana/dashboards } }

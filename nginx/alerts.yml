# Example Prometheus alerts. They expect one scrape job, named waypost, for each cluster.
# docs/monitoring.md describes the metrics.

groups:
  - name: waypost-clients
    rules:
      - alert: WaypostClientsGetErrors
        expr: |
          sum by (job) (rate(waypost_requests_total{status=~"5.."}[5m]))
            / sum by (job) (rate(waypost_requests_total[5m])) > 0.05
          and sum by (job) (rate(waypost_requests_total{status=~"5.."}[5m])) > 0.1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of responses have a 5xx status."

      - alert: WaypostConnectorDown
        expr: max by (job, instance, connector) (waypost_origin_up) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} reports every origin of {{ $labels.connector }} as down."

      - alert: WaypostOriginDown
        expr: min by (job, connector, address, port, role) (waypost_origin_up) == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} {{ $labels.address }} of {{ $labels.connector }} is down."

      - alert: WaypostCertificateExpiresSoon
        expr: |
          min by (job, name) (waypost_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The certificate for {{ $labels.name }} expires in less than 14 days."

  - name: waypost-cluster
    rules:
      - alert: WaypostNodeDown
        expr: up{job="waypost"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it is down, or rejects the credential."

      - alert: WaypostNoLeader
        expr: max by (job) (waypost_raft_role{role="leader"}) == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The cluster has no leader, so writes fail. Proxying is unaffected."

      - alert: WaypostNodeNotReady
        expr: waypost_ready == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is not ready. See its /v1/cluster/status for the reason."

      - alert: WaypostNodeCutOff
        expr: waypost_raft_leader_contact_age_seconds > 30
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} last heard from a leader {{ $value | humanizeDuration }} ago."

      - alert: WaypostOwnerReplaced
        expr: increase(waypost_replaced_owners_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} killed a frozen owner worker. See its error log."

      - alert: WaypostNodeBehind
        expr: |
          waypost_generation
            < on (job) group_left max by (job) (waypost_generation offset 2m)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a replication lag of over 2 minutes."

      - alert: WaypostWritesSlow
        expr: |
          histogram_quantile(0.9, sum by (job, le) (rate(waypost_write_seconds_bucket[5m]))) > 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The 90th percentile of write latency exceeds 1 s."

      - alert: WaypostCredentialsRefused
        expr: sum by (job, reason) (rate(waypost_refused_credentials_total[5m])) > 0.2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Authentication is failing repeatedly ({{ $labels.reason }})."

# For `promtool test rules`: each alert fires on its condition, and none on a healthy cluster.

rule_files: [../../../../nginx/alerts.yml]
evaluation_interval: 1m

tests:
  - name: healthy
    interval: 1m
    input_series:
      - { series: 'up{job="waypost",instance="a"}', values: 1x20 }
      - { series: 'waypost_requests_total{job="waypost",instance="a",status="200"}', values: 0+6000x20 }
      - { series: 'waypost_requests_total{job="waypost",instance="a",status="502"}', values: 0+60x20 }
      - { series: 'waypost_origin_up{job="waypost",instance="a",connector="shop",address="one",port="80",role="primary"}', values: 1x20 }
      - { series: 'waypost_certificate_expiry_timestamp_seconds{job="waypost",instance="a",name="shop.example"}', values: 2592000x20 }
      - { series: 'waypost_raft_role{job="waypost",instance="a",role="leader"}', values: 1x20 }
      - { series: 'waypost_raft_role{job="waypost",instance="b",role="leader"}', values: 0x20 }
      - { series: 'waypost_ready{job="waypost",instance="a"}', values: 1x20 }
      # An election.
      - { series: 'waypost_raft_leader_contact_age_seconds{job="waypost",instance="a"}', values: 0x13 2 0x5 }
      - { series: 'waypost_replaced_owners_total{job="waypost",instance="a"}', values: 1x20 }
      # Nodes are scraped at different moments.
      - { series: 'waypost_generation{job="waypost",instance="a"}', values: 50+100x20 }
      - { series: 'waypost_generation{job="waypost",instance="b"}', values: 0+100x20 }
      - { series: 'waypost_write_seconds_bucket{job="waypost",instance="a",le="0.01"}', values: 0+100x20 }
      - { series: 'waypost_write_seconds_bucket{job="waypost",instance="a",le="+Inf"}', values: 0+100x20 }
      - { series: 'waypost_refused_credentials_total{job="waypost",instance="a",reason="unauthorized"}', values: 0+1x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 15m, exp_samples: [] }

  - name: everything wrong
    interval: 1m
    input_series:
      - { series: 'up{job="waypost",instance="c"}', values: 0x20 }
      - { series: 'waypost_requests_total{job="waypost",instance="a",status="200"}', values: 0+540x20 }
      - { series: 'waypost_requests_total{job="waypost",instance="a",status="502"}', values: 0+60x20 }
      - { series: 'waypost_origin_up{job="waypost",instance="a",connector="shop",address="one",port="80",role="primary"}', values: 0x20 }
      - { series: 'waypost_origin_up{job="waypost",instance="a",connector="blog",address="two",port="80",role="primary"}', values: 0x20 }
      - { series: 'waypost_origin_up{job="waypost",instance="a",connector="blog",address="spare",port="80",role="backup"}', values: 1x20 }
      - { series: 'waypost_certificate_expiry_timestamp_seconds{job="waypost",instance="a",name="shop.example"}', values: 864000x20 }
      - { series: 'waypost_raft_role{job="waypost",instance="a",role="leader"}', values: 0x20 }
      - { series: 'waypost_ready{job="waypost",instance="a"}', values: 0x20 }
      - { series: 'waypost_raft_leader_contact_age_seconds{job="waypost",instance="b"}', values: 0+60x20 }
      - { series: 'waypost_replaced_owners_total{job="waypost",instance="a"}', values: 0x10 1x10 }
      - { series: 'waypost_generation{job="waypost",instance="a"}', values: 8x20 }
      - { series: 'waypost_generation{job="waypost",instance="b"}', values: 7x20 }
      - { series: 'waypost_write_seconds_bucket{job="waypost",instance="a",le="1.0"}', values: 0+50x20 }
      - { series: 'waypost_write_seconds_bucket{job="waypost",instance="a",le="2.5"}', values: 0+100x20 }
      - { series: 'waypost_write_seconds_bucket{job="waypost",instance="a",le="+Inf"}', values: 0+100x20 }
      - { series: 'waypost_refused_credentials_total{job="waypost",instance="a",reason="unauthorized"}', values: 0+60x20 }
    promql_expr_test:
      - expr: count by (alertname, instance, connector) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="WaypostClientsGetErrors"}', value: 1 }
          - { labels: '{alertname="WaypostConnectorDown",instance="a",connector="shop"}', value: 1 }
          - { labels: '{alertname="WaypostOriginDown",connector="shop"}', value: 1 }
          - { labels: '{alertname="WaypostOriginDown",connector="blog"}', value: 1 }
          - { labels: '{alertname="WaypostCertificateExpiresSoon"}', value: 1 }
          - { labels: '{alertname="WaypostNodeDown",instance="c"}', value: 1 }
          - { labels: '{alertname="WaypostNoLeader"}', value: 1 }
          - { labels: '{alertname="WaypostNodeNotReady",instance="a"}', value: 1 }
          - { labels: '{alertname="WaypostNodeCutOff",instance="b"}', value: 1 }
          - { labels: '{alertname="WaypostOwnerReplaced",instance="a"}', value: 1 }
          - { labels: '{alertname="WaypostNodeBehind",instance="b"}', value: 1 }
          - { labels: '{alertname="WaypostWritesSlow"}', value: 1 }
          - { labels: '{alertname="WaypostCredentialsRefused"}', value: 1 }

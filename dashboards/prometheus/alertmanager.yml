# An example. As it stands, alerts show in Alertmanager's page and go nowhere else: give each
# receiver a destination.
route:
  receiver: ticket
  group_by: [alertname, job]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: ['severity="critical"']
      receiver: page
      group_wait: 10s
      repeat_interval: 2h

receivers:
  - name: page
    # webhook_configs:
    #   - url: https://pager.example.com/threebooks
  - name: ticket
    # slack_configs:
    #   - api_url_file: /run/secrets/slack_webhook_url
    #     send_resolved: true
    #     text: '{{ range .Alerts }}{{ .Annotations.summary }}{{ "\n" }}{{ end }}'

inhibit_rules:
  - source_matchers: ['alertname="ThreebooksCeilingReached"']
    target_matchers: ['alertname=~"ThreebooksCeilingNear|ThreebooksCeilingForecast"']
    equal: [job, kind, account, per, dimension]
  - source_matchers: ['alertname="ThreebooksStoreDown"']
    target_matchers: ['alertname="ThreebooksSpoolNotDraining"']
    equal: [job, instance]

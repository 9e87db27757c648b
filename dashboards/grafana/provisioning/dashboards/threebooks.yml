apiVersion: 1

providers:
  - name: threebooks
    folder: threebooks
    type: file
    allowUiUpdates: false
    options:
      path: /var/lib/grafana/dashboards

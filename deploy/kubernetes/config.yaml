apiVersion: v1
kind: ConfigMap
metadata:
  name: threebooks
data:
  threebooks.yaml: |
    # The store, the admin token and the vendors' keys come from the Secret named threebooks.
    keys:
      first: {secret: "${CALLER_KEY}"}
    ceiling: {usd: 100, per: day}
    retention: {days: 30}
    log: {format: json}

# The store, the admin token and the vendors' keys come from compose.yaml.
keys:
  first: {secret: "${CALLER_KEY}"}
ceiling: {usd: 100, per: day}
retention: {days: 30}
# Prometheus scrapes /metrics under the service's name.
allowed_hosts: [threebooks]
log: {format: json}

# One machine: SQLite and the admin token are in /var/lib/threebooks, and only loopback is served.
# Vendors' keys go in /etc/threebooks/environment, such as OPENAI_API_KEY=...
ceiling: {usd: 100, per: day}
log: {format: json}

"""Builds the Grafana dashboards. It is not part of the installed package."""

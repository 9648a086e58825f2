"""The source of the Grafana dashboards. `python -m deploy.dashboards` writes them to the chart."""

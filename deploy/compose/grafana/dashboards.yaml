apiVersion: 1
providers:
  - name: shardbag
    type: file
    options: {path: /etc/grafana/dashboards}

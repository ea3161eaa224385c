apiVersion: 1
providers:
  - name: dts-stream
    type: file
    options:
      path: /etc/grafana/dashboards

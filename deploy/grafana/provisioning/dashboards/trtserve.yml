apiVersion: 1
providers:
  - name: trtserve
    type: file
    options:
      path: /etc/grafana/dashboards

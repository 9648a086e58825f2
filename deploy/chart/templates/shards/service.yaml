apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-shards
  labels:
    {{- include "shardbag.labels" . | nindent 4 }}
    shardbag/scrape: "true"
spec:
  clusterIP: None
  # Routers ask each shard what it holds, so they should find one while it is still loading.
  publishNotReadyAddresses: true
  selector: {{- include "shardbag.shardSelector" . | nindent 4 }}
  ports: {{- include "shardbag.servicePorts" . | nindent 4 }}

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
{{- range $group := .Values.shards.groups }}
{{- $ports := include "shardbag.processPorts" $group.processes | fromYaml }}
{{- if $ports.grpc }}
---
# The ports that only this group's pods have.
apiVersion: v1
kind: Service
metadata:
  name: {{ $.Release.Name }}-shards-{{ $group.name }}
  labels:
    {{- include "shardbag.labels" $ | nindent 4 }}
    shardbag/scrape: "true"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shardbag.shardSelector" $ | nindent 4 }}
    shardbag/group: {{ quote $group.name }}
  ports:
    {{- range concat $ports.grpc $ports.http }}
    {{- include "shardbag.servicePort" (list $ .) | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}

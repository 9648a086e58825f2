{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $more := include "shardbag.allProcessPorts" . | fromYaml }}
{{- /* A rule with an empty `from` admits everyone, so each is left out when it has no peers. */ -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "shardbag.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardbag.routerSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with $policy.clients }}
    - from: {{ toJson . }}
      ports: [{port: grpc}, {port: http}]
    {{- end }}
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-shards
  labels: {{- include "shardbag.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardbag.shardSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "shardbag.routerSelector" . | nindent 14 }}
      ports: [{port: grpc}{{ range $more.grpc }}, {port: {{ .name }}}{{ end }}]
    {{- if and $policy.directClients $policy.clients }}
    - from: {{ toJson $policy.clients }}
      ports: [{port: grpc}{{ range $more.grpc }}, {port: {{ .name }}}{{ end }}]
    {{- end }}
    {{- with $policy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: http}{{ range $more.http }}, {port: {{ .name }}}{{ end }}]
    {{- end }}
{{- end }}

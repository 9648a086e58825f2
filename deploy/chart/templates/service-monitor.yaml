{{- if .Values.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (include "shardbag.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardbag.selector" . | nindent 6 }}
      shardbag/scrape: "true"
  endpoints:
    {{- range prepend (include "shardbag.allProcessPorts" . | fromYaml).http (dict "name" "http") }}
    - port: {{ .name }}
      scheme: {{ include "shardbag.scheme" $ }}
      interval: {{ $.Values.serviceMonitor.interval }}
      relabelings:
        # The rules and dashboards expect routers and shards in one job.
        - {action: replace, targetLabel: job, replacement: {{ $.Release.Name | quote }}}
        {{- /* They also expect one process in an instance. */}}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]{{ with .port }}, replacement: "$1:{{ . }}"{{ end }}}
      {{- with $.Values.token.secretName }}
      authorization:
        credentials: {name: {{ quote . }}, key: {{ quote $.Values.token.key }}}
      {{- end }}
      {{- with $.Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "shardbag.serverName" $ | quote }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- if $.Values.tls.mutual }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
    {{- end }}
{{- end }}

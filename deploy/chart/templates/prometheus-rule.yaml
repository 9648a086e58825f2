{{- if .Values.prometheusRule.enabled }}
{{- $scope := printf "namespace=%q, job=%q" .Release.Namespace .Release.Name }}
{{- $rules := .Files.Get "files/rules.yaml" | replace `job="shardbag"` $scope }}
{{- with .Values.prometheusRule.certificateHours }}
{{- $rules = replace "< 168 * 3600" (printf "< %d * 3600" (int .)) $rules }}
{{- end }}
{{- $rules = fromYaml $rules }}
{{- with $url := .Values.prometheusRule.runbookUrl }}
{{- range $rules.groups }}
{{- range .rules }}
{{- if .alert }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $url (lower .alert)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (include "shardbag.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  groups:
    {{- range $rules.groups }}
    {{- /* With one replica by choice, that alert would never stop. */}}
    {{- if or (ne .name "shardbag-redundancy") (gt (int $.Values.shards.replicas) 1) }}
    - {{- toYaml . | nindent 6 }}
    {{- end }}
    {{- end }}
{{- end }}

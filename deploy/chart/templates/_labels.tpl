{{- define "shardbag.selector" -}}
app.kubernetes.io/name: shardbag
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardbag.labels" -}}
{{ include "shardbag.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{- define "shardbag.routerSelector" -}}
{{ include "shardbag.selector" . }}
app.kubernetes.io/component: router
{{- end }}

{{- define "shardbag.shardSelector" -}}
{{ include "shardbag.selector" . }}
app.kubernetes.io/component: shard
{{- end }}

{{/* The replicas of one slot, which is the first of its pod. Takes (list $ GROUP SLOT). */}}
{{- define "shardbag.slotSelector" -}}
{{ include "shardbag.shardSelector" (first .) }}
shardbag/group: {{ (index . 1).name | quote }}
shardbag/slot: {{ index . 2 | quote }}
{{- end }}

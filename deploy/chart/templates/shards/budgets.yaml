{{- range $group := .Values.shards.groups }}
{{- range $slot := untilStep 0 (int $group.count) (int ($group.processes | default 1)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $group.name }}-{{ $slot }}
  labels: {{- include "shardbag.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardbag.slotSelector" (list $ $group $slot) | nindent 6 }}
{{- end }}
{{- end }}

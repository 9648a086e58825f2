apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "shardbag.labels" . | nindent 4 }}
  {{- with .Values.router.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{- include "shardbag.routerSelector" . | nindent 4 }}
  ports: {{- include "shardbag.servicePorts" . | nindent 4 }}

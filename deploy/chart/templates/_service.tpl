{{/* Meshes take the names grpc and http for plaintext, and gateways read only appProtocol. */}}
{{- define "shardbag.servicePorts" -}}
{{- $stated := .Values.appProtocol | default dict }}
{{- $isPlain := empty .Values.tls.secretName -}}
- name: grpc
  port: 50051
  targetPort: grpc
  appProtocol: {{ $stated.grpc | default (ternary "kubernetes.io/h2c" "tls" $isPlain) | quote }}
- name: http
  port: 8080
  targetPort: http
  {{- with $stated.http | default (ternary "" "https" $isPlain) }}
  appProtocol: {{ quote . }}
  {{- end }}
{{- end }}

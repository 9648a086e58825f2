{{- define "shardbag.servicePorts" -}}
{{ include "shardbag.servicePort" (list . (dict "name" "grpc" "port" 50051)) }}
{{ include "shardbag.servicePort" (list . (dict "name" "http" "port" 8080)) }}
{{- end }}

{{/* Takes (list $ {name, port}). Meshes take the names grpc and http for plaintext, and gateways read only appProtocol. */}}
{{- define "shardbag.servicePort" -}}
{{- $values := (first .).Values }}
{{- $name := (last .).name }}
{{- $kind := splitList "-" $name | first }}
{{- $usual := ternary (dict "grpc" "kubernetes.io/h2c") (dict "grpc" "tls" "http" "https") (empty $values.tls.secretName) -}}
- name: {{ $name }}
  port: {{ (last .).port }}
  targetPort: {{ $name }}
  {{- with get ($values.appProtocol | default dict) $kind | default (get $usual $kind) }}
  appProtocol: {{ quote . }}
  {{- end }}
{{- end }}

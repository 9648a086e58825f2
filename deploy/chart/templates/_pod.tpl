{{/* What the pods of routers and shards share. Some take (list $ VALUES_OF_THE_COMPONENT). */}}

{{- define "shardbag.podSpec" -}}
{{- $values := (first .).Values -}}
# A Service named shardbag would otherwise set SHARDBAG_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add $values.drain.delaySeconds $values.drain.seconds 10 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- $optional := merge (pick (last .) "nodeSelector" "tolerations" "priorityClassName" "runtimeClassName") (pick $values "imagePullSecrets" "serviceAccountName") }}
{{- range $key, $value := $optional }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shardbag.container" -}}
{{- $root := first . -}}
image: {{ (last .).image | quote }}
imagePullPolicy: {{ $root.Values.imagePullPolicy }}
command: [shardbag]
{{- with (last .).extraEnv }}
env: {{ toJson . }}
{{- end }}
ports:
  - {name: grpc, containerPort: 50051}
  - {name: http, containerPort: 8080}
  {{- with include "shardbag.processPorts" (last .).processes | fromYaml }}
  {{- range concat .grpc .http }}
  - {name: {{ .name }}, containerPort: {{ .port }}}
  {{- end }}
  {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
readinessProbe:
  httpGet: {path: /readyz, port: http, scheme: {{ include "shardbag.scheme" $root | upper }}}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /healthz, port: http, scheme: {{ include "shardbag.scheme" $root | upper }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "shardbag.args" -}}
- {{ printf "--host=%s" .Values.host | quote }}
- --port=50051
- --http-port=8080
- --log-format={{ .Values.logFormat }}
- --drain-delay-seconds={{ int .Values.drain.delaySeconds }}
- --drain-seconds={{ int .Values.drain.seconds }}
{{- if .Values.tls.secretName }}
- --tls-cert=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
- --tls-ca=/secrets/tls/ca.crt
- {{ printf "--tls-server-name=%s" (include "shardbag.serverName" .) | include "shardbag.literal" }}
{{- if .Values.tls.mutual }}
- --mutual-tls
{{- end }}
{{- end }}
{{- if .Values.token.secretName }}
- --token-file=/secrets/token/token
{{- end }}
{{- end }}

{{- define "shardbag.volumeMounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if .Values.tls.secretName }}
{{- /* The whole Secret: the kubelet never renews a file that is mounted by subPath. */}}
- {name: tls, mountPath: /secrets/tls, readOnly: true}
{{- end }}
{{- if .Values.token.secretName }}
- {name: token, mountPath: /secrets/token, readOnly: true}
{{- end }}
{{- end }}

{{- define "shardbag.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with .Values.tls.secretName }}
- name: tls
  secret: {secretName: {{ quote . }}}
{{- end }}
{{- with .Values.token.secretName }}
- name: token
  secret:
    secretName: {{ quote . }}
    items:
      - {key: {{ quote $.Values.token.key }}, path: token}
{{- end }}
{{- end }}

{{- define "shardbag.scheme" -}}
{{ if .Values.tls.secretName }}https{{ else }}http{{ end }}
{{- end }}

{{- define "shardbag.serverName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" .Release.Name .Release.Namespace) }}
{{- end }}

{{/* An argument in which the kubelet will not expand $(NAME). */}}
{{- define "shardbag.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* The arguments that decide a group's plan. Takes the group. */}}
{{- define "shardbag.planArgs" -}}
--shards={{ int .count }} --sharding={{ .sharding | default "auto" }}
{{- with .memory }} --memory={{ nospace . }}{{ end }}
{{- end }}

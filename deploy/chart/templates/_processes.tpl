{{/* For pods that run several shard processes. The first has the port grpc, and http is the parent's. */}}

{{/* The further ports of a pod of this many processes, as {grpc: [{name, port}], http: [...]}. */}}
{{- define "shardbag.processPorts" -}}
{{- $grpc := list }}
{{- $http := list }}
{{- if gt (int .) 1 }}
{{- range $nth := until (int .) }}
{{- if $nth }}
{{- $grpc = append $grpc (dict "name" (printf "grpc-%d" $nth) "port" (add 50051 $nth)) }}
{{- end }}
{{- $http = append $http (dict "name" (printf "http-%d" $nth) "port" (add 8081 $nth)) }}
{{- end }}
{{- end }}
{{- dict "grpc" $grpc "http" $http | toYaml }}
{{- end }}

{{/* The same for all of the release's groups together. */}}
{{- define "shardbag.allProcessPorts" -}}
{{- $most := 1 }}
{{- range .Values.shards.groups }}
{{- $most = max $most (.processes | default 1) }}
{{- end }}
{{- include "shardbag.processPorts" $most }}
{{- end }}

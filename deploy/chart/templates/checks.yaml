{{- /* What the schema cannot say, or not in words that help. */ -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,35}$" .Release.Name) }}
{{- fail "the release's name also names Services and StatefulSets: start it with a letter, and use at most 36 letters, digits and dashes" }}
{{- end }}

{{- if eq (empty .Values.model.url) (empty .Values.model.volume) }}
{{- fail "set exactly one of model.url and model.volume" }}
{{- end }}

{{- $cache := .Values.model.cache | default dict }}
{{- if and $cache.size (not (or .Values.model.url $cache.forVolume)) }}
{{- fail "model.cache.size needs a cache: set model.cache.forVolume to keep one for model.volume" }}
{{- end }}
{{- if and $cache.size $cache.medium }}
{{- fail "model.cache.size requests disk, but a cache with a medium is in memory: add its size to shards.resources" }}
{{- end }}

{{- with .Values.model.default }}
{{- if not $.Values.model.root }}
{{- fail "model.default needs model.root: true" }}
{{- end }}
{{- if or (contains "/" .) (hasPrefix "." .) }}
{{- fail (printf "model.default is %q, but must be the name of a subfolder of the root, with no slash and no leading dot" .) }}
{{- end }}
{{- end }}

{{- range .Values.shards.extraArgs }}
{{- if regexMatch "^--root(=|$)" . }}
{{- fail "set model.root: true, in place of --root in shards.extraArgs" }}
{{- end }}
{{- if regexMatch "^--processes(=|$)" . }}
{{- fail "set processes in shards.groups, in place of --processes in shards.extraArgs" }}
{{- end }}
{{- if and $.Values.model.root (regexMatch "^--plan(=|$)" .) }}
{{- fail "--plan in shards.extraArgs is one model's, so it does not go with model.root" }}
{{- end }}
{{- end }}

{{- range list "gpuResource" "gpuMemory" }}
{{- if and (get $.Values.shards .) (ne $.Values.shards.device "cuda") }}
{{- fail (printf "shards.%s needs shards.device: cuda" .) }}
{{- end }}
{{- end }}

{{- if and .Values.tls.mutual (not .Values.tls.secretName) }}
{{- fail "tls.mutual needs tls.secretName" }}
{{- end }}

{{- $seen := dict }}
{{- range .Values.shards.groups }}
{{- if hasKey $seen .name }}
{{- fail (printf "shards.groups has two groups named %q" .name) }}
{{- end }}
{{- $_ := set $seen .name true }}
{{- $processes := int (.processes | default 1) }}
{{- if mod (int .count) $processes }}
{{- fail (printf "group %q has a count of %d slots, which must be a multiple of its %d processes in a pod" .name (int .count) $processes) }}
{{- end }}

{{- /* Slots roll at their own pace, so for a while neither plan would be complete. */}}
{{- $wanted := include "shardbag.planArgs" . }}
{{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace (printf "%s-%s-0" $.Release.Name .name) }}
{{- $running := dig "metadata" "annotations" "shardbag/plan" $wanted . }}
{{- if ne $running $wanted }}
{{- fail (printf "%s runs with %q, and changing that to %q in place would interrupt lookups: add a group with another name, then remove this one" .metadata.name $running $wanted) }}
{{- end }}
{{- $had := dig "metadata" "annotations" "shardbag/processes" "1" . | int }}
{{- if ne $had $processes }}
{{- fail (printf "%s runs with processes: %d, and changing that to %d in place would interrupt lookups: add a group with another name, then remove this one" .metadata.name $had $processes) }}
{{- end }}
{{- if ne (dig "metadata" "annotations" "shardbag/root" "" . | empty) (empty $.Values.model.root) }}
{{- fail (printf "changing model.root while %s runs would interrupt lookups: install another release, and move the callers to it" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}

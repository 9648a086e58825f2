{{- $shards := .Values.shards }}
{{- $model := .Values.model }}
{{- $source := $model.url | default (printf "/models/%s" $model.path) }}
{{- $cache := $model.cache | default dict }}
{{- $hasCache := or $model.url $cache.forVolume }}
{{- range $group := $shards.groups }}
{{- $processes := int ($group.processes | default 1) }}
{{- $resources := deepCopy ($group.resources | default $shards.resources | default dict) }}
{{- if eq $shards.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict ($shards.gpuResource | default "nvidia.com/gpu") 1)) }}
{{- end }}
{{- with $cache.size }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" .)) }}
{{- end }}
{{- range $slot := untilStep 0 (int $group.count) $processes }}
{{- $selector := include "shardbag.slotSelector" (list $ $group $slot) }}
{{- $apart := dict "topologyKey" $shards.spreadTopologyKey "labelSelector" (dict "matchLabels" (fromYaml $selector)) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.Release.Name }}-{{ $group.name }}-{{ $slot }}
  labels: {{- merge (fromYaml $selector) (include "shardbag.labels" $ | fromYaml) | toYaml | nindent 4 }}
  annotations:
    shardbag/plan: {{ include "shardbag.planArgs" $group | quote }}
    {{- if gt $processes 1 }}
    shardbag/processes: {{ quote $processes }}
    {{- end }}
    {{- if $model.root }}
    shardbag/root: "true"
    {{- end }}
spec:
  serviceName: {{ $.Release.Name }}-shards
  replicas: {{ int $shards.replicas }}
  # Parallel would replace a slot's last ready replica while another one is down.
  podManagementPolicy: OrderedReady
  updateStrategy: {type: RollingUpdate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      {{- with $shards.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shardbag.podSpec" (list $ $shards) | nindent 6 }}
      affinity:
        podAntiAffinity:
          {{- if eq $shards.spread "required" }}
          requiredDuringSchedulingIgnoredDuringExecution:
            - {{- toYaml $apart | nindent 14 }}
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm: {{- toYaml $apart | nindent 16 }}
          {{- end }}
      containers:
        - name: shard
          {{- include "shardbag.container" (list $ (merge (dict "processes" $processes) $shards)) | nindent 10 }}
          args:
            - shard
            {{- if $model.root }}
            - {{ printf "--root=%s" $source | include "shardbag.literal" }}
            {{- else }}
            - {{ include "shardbag.literal" $source }}
            {{- end }}
            {{- with $model.default }}
            - {{ printf "--default-model=%s" . | include "shardbag.literal" }}
            {{- end }}
            {{- if $hasCache }}
            - --cache-dir=/cache
            {{- end }}
            {{- if and $cache.forVolume (not $model.url) }}
            - --cache-volume
            {{- end }}
            - --index={{ $slot }}
            {{- range include "shardbag.planArgs" $group | splitList " " }}
            - {{ include "shardbag.literal" . }}
            {{- end }}
            {{- if gt $processes 1 }}
            - --processes={{ $processes }}
            {{- end }}
            - --poll-seconds={{ $model.pollSeconds }}
            - --device={{ $shards.device }}
            {{- with $shards.gpuMemory }}
            - --gpu-memory={{ nospace . }}
            {{- end }}
            - --kernel={{ $shards.kernel }}
            {{- include "shardbag.args" $ | nindent 12 }}
            {{- range $shards.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          {{- with $model.credentialsSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          startupProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ include "shardbag.scheme" $ | upper }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $shards.startupSeconds 2 }}
          resources: {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- include "shardbag.volumeMounts" $ | nindent 12 }}
            {{- if $hasCache }}
            - {name: cache, mountPath: /cache}
            {{- end }}
            {{- if not $model.url }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
      volumes:
        {{- include "shardbag.volumes" $ | nindent 8 }}
        {{- if $hasCache }}
        - {name: cache, emptyDir: {{ pick $cache "sizeLimit" "medium" | toJson }}}
        {{- end }}
        {{- if not $model.url }}
        - {{ merge (dict "name" "models") ($model.volume | default dict) | toJson }}
        {{- end }}
{{- end }}
{{- end }}

{{- $router := .Values.router -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "shardbag.labels" . | nindent 4 }}
spec:
  {{- if not $router.autoscaling.enabled }}
  replicas: {{ int $router.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # A new router is not ready before every slot is.
  progressDeadlineSeconds: {{ add .Values.shards.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "shardbag.routerSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardbag.routerSelector" . | nindent 8 }}
      {{- with $router.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shardbag.podSpec" (list . $router) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "shardbag.routerSelector" . | nindent 14 }}
      containers:
        - name: router
          {{- include "shardbag.container" (list . $router) | nindent 10 }}
          args:
            - router
            - --shard={{ .Release.Name }}-shards:50051
            {{- range $group := .Values.shards.groups }}
            {{- range (include "shardbag.processPorts" $group.processes | fromYaml).grpc }}
            - --shard={{ $.Release.Name }}-shards-{{ $group.name }}:{{ .port }}
            {{- end }}
            {{- end }}
            {{- include "shardbag.args" . | nindent 12 }}
            {{- range $router.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          # Not /readyz: restarting a router would not make its shards load sooner.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "shardbag.scheme" . | upper }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts: {{- include "shardbag.volumeMounts" . | nindent 12 }}
      volumes: {{- include "shardbag.volumes" . | nindent 8 }}

# A cluster IP ties a client's one stream to one router. Given this name, it uses them all.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-routers
  labels:
    {{- include "shardbag.labels" . | nindent 4 }}
    shardbag/scrape: "true"
spec:
  clusterIP: None
  selector: {{- include "shardbag.routerSelector" . | nindent 4 }}
  ports: {{- include "shardbag.servicePorts" . | nindent 4 }}

# Set both images and one source of the model. docs/operations/kubernetes.md explains the rest.

model:
  # Either a model directory in object storage, as s3://, gs:// or az://bucket/prefix ...
  url: ""
  # ... with a Secret whose keys become environment variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  # Or any volume that every shard can mount, such as {persistentVolumeClaim: {claimName: models}},
  volume: {}
  # and the model directory's path within it.
  path: ""
  # An emptyDir for each shard's own rows. It also takes an emptyDir's sizeLimit and medium.
  cache:
    # The ephemeral storage that each shard requests for it, such as 200Gi. Allow for two versions.
    size: ""
    # With `url` there is always a cache. With true, shards also copy their rows from a volume.
    forVolume: false
  # With true, `url` or `path` is a root: each of its subfolders is served as a model of that name.
  root: false
  # The root's model for lookups that name none. Without it, every lookup must name one.
  default: ""
  # How often each shard looks for a new version. In object storage, each look costs requests.
  pollSeconds: 2

shards:
  # The shard-cpu or shard-cuda image of docker/Dockerfile, in your registry.
  image: ""
  # A group is one complete plan, of `count` slots. It may also set `sharding`, `memory` and
  # `processes`, as the flags of those names do, and `resources` of its own. A pod holds `processes`
  # slots, by default 1, on one GPU. Two groups exist only while resharding.
  groups:
    - name: a
      count: 2
  # Pods of each slot. With one, an upgrade or an eviction interrupts lookups.
  replicas: 2
  # `required` leaves a replica unscheduled rather than put it beside another of its slot.
  spread: required
  spreadTopologyKey: kubernetes.io/hostname
  # `cuda` gives each pod one GPU.
  device: cpu
  # Its resource, if not nvidia.com/gpu. For instance a MIG slice, nvidia.com/mig-3g.20gb.
  gpuResource: ""
  # The most rows that each shard process keeps on the GPU, such as 60GiB. By default all of them.
  gpuMemory: ""
  # Such as `nvidia`, where NVIDIA's container runtime is not the nodes' default.
  runtimeClassName: ""
  kernel: auto
  # A shard that has not loaded its rows after this long is restarted.
  startupSeconds: 1800
  resources:
    requests: {cpu: "1", memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

router:
  # The router image of docker/Dockerfile, in your registry.
  image: ""
  # Ignored while autoscaling is enabled.
  replicas: 2
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Of the CPU request.
    targetCPUPercent: 60
  service:
    type: ClusterIP
    annotations: {}
  # A router does most of its work on one core: add routers, not cores.
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

imagePullPolicy: IfNotPresent
imagePullSecrets: []
# An existing ServiceAccount, for instance one that is bound to a cloud role that reads the bucket.
serviceAccountName: ""
# Use "::" in an IPv6 cluster.
host: 0.0.0.0
logFormat: json
# After SIGTERM a pod serves on for the delay, then gives open requests `seconds` to end. Callers
# find its successor by DNS, so keep the delay over the cluster's DNS TTL.
drain:
  delaySeconds: 35
  seconds: 20
# For the ports of every Service. By default, grpc is kubernetes.io/h2c, or tls under TLS, and http
# is unset, or https under TLS.
appProtocol:
  grpc: ""
  http: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, which routers and shards share.
  secretName: ""
  # A name in that certificate. By default RELEASE.NAMESPACE.svc.
  serverName: ""
  # Require callers to show a certificate from the same CA.
  mutual: false

token:
  # A Secret that holds the bearer token which callers must show.
  secretName: ""
  key: token

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call the routers. By default, the pods of this namespace.
  clients:
    - podSelector: {}
  # Let them call shards too, as direct=True does.
  directClients: false
  # Peers that may reach every pod's HTTP port, to scrape it.
  scrapers: []

# The first two need the Prometheus Operator's CRDs. `labels` are what your installation selects by.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
prometheusRule:
  enabled: false
  labels: {}
  # Where you publish docs/operations/runbook.md. Each alert then has a runbook_url into that page.
  runbookUrl: ""
  # Warn when a served certificate has less than this left. Keep it under the time left at renewal.
  certificateHours: 168
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"

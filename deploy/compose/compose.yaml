# A router, two CPU shards, Prometheus and Grafana on one machine:
#   MODEL_DIR=$PWD/models/ctr docker compose -f deploy/compose/compose.yaml up --build
name: shardbag

x-server: &server
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  restart: unless-stopped
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8080/readyz")
    interval: 10s
    start_period: 10m

x-shard: &shard
  <<: *server
  build: {context: ../.., dockerfile: docker/Dockerfile, target: shard-cpu}
  volumes:
    - type: bind
      source: ${MODEL_DIR:?set MODEL_DIR to the absolute path of a model directory}
      target: /model
      read_only: true

services:
  router:
    <<: *server
    build: {context: ../.., dockerfile: docker/Dockerfile, target: router}
    command: [router, "--shard=shard-0:50051", "--shard=shard-1:50051"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]

  shard-0:
    <<: *shard
    command: [shard, /model, --index=0, --shards=2]

  shard-1:
    <<: *shard
    command: [shard, /model, --index=1, --shards=2]

  prometheus:
    image: docker.io/prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/rules.yaml:/etc/prometheus/rules.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: docker.io/grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/shardbag.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/shardbag.yaml:ro
      - ../chart/files/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

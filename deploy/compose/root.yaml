# Added to compose.yaml, it serves every model directory in MODEL_DIR. DEFAULT_MODEL is optional:
#   MODEL_DIR=$PWD/models DEFAULT_MODEL=ctr \
#     docker compose -f deploy/compose/compose.yaml -f deploy/compose/root.yaml up --build
services:
  shard-0:
    command: [shard, --root, /model, "--default-model=${DEFAULT_MODEL:-}", --index=0, --shards=2]

  shard-1:
    command: [shard, --root, /model, "--default-model=${DEFAULT_MODEL:-}", --index=1, --shards=2]

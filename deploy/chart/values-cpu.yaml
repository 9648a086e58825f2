# Shards on CPU nodes. Use the shard-cpu image.
shards:
  device: cpu
  # Rows are mapped from the file, so request the slot's bytes, twice for swaps, and 1 GiB more.
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # By default a shard would start a thread for each core of its node.
  extraArgs: [--threads=4]

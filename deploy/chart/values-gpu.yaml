# One GPU for each shard pod. Use the shard-cuda image.
shards:
  device: cuda
  resources:
    requests: {cpu: "4", memory: 16Gi}
  # For each process of a pod.
  extraArgs: [--threads=4]
  # NVIDIA's GPU Operator sets this label. Without it, copy this file and name your own.
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Values for ABot-World on two to eight H100s. docs/server.md has the command.
config: |
  # Time for a new hub's Pod to start before the sessions are given up.
  lease_s = 60

  [models.world]
  model = "abot-world"
  max_sessions = 96

pools:
  world:
    args: [--config, abot-h100-fp8]
    replicas: 2
    maxReplicas: 8
    resources:
      requests: {cpu: 8, memory: 48Gi}
      limits: {nvidia.com/gpu: 1}

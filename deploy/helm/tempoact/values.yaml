# An image built from deploy/Containerfile.
image: ""
imagePullSecrets: []

# The hub's config, as TOML text. The chart sets `bind`, `keys`, `workers`, `probe_bind`,
# `metrics_bind`, `insecure_metrics` and `store`. Unless you set them here, it also turns
# `trusted_network` on, and fits `recovery_timeout_s` to each pool. A change restarts the hub.
config: ""

# The contents of files from `tempoact keygen`, which go into Secrets.
keys:
  hub: ""     # --set-file keys.hub=keys/hub.key
  worker: ""  # --set-file keys.worker=keys/worker.key

# Public keys by name, as in --set-file allowed.client.arm-7=keys/allowed/client/arm-7.pub
# A change restarts the hub.
allowed:
  client: {}
  operator: {}

hub:
  # Each hub gets all of `pools` for itself. More than one need a `store`.
  replicas: 1
  # PostgreSQL's address, postgresql://..., which goes into a Secret. Without one, named sessions
  # are in SQLite, on a claim of the default storage class or else on a `volume` such as
  # {persistentVolumeClaim: {claimName: sessions}}.
  store: ""
  # The certificate of the authority that signed PostgreSQL's. To use it, end the address in
  # ?sslmode=verify-full&sslrootcert=/etc/tempoact/db-ca.crt
  storeCa: ""
  volumeSize: 20Gi
  volume: {}
  serviceType: ClusterIP
  # The ports of the bridges that the config starts, by name, as in `web: 8000`.
  ports: {}
  # Network policy peers. With none, anyone may reach port 5870 and the bridges.
  clientsFrom: []
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  resources:
    requests: {cpu: 2, memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# One entry for each of the config's `models`, or one named `default` for a single `model`.
pools: {}

# What a pool has, unless its entry says otherwise. A key there replaces the whole key here.
poolDefaults:
  # More options for `tempoact worker`. Changing these, or the image, upgrades this pool alone.
  args: []
  image: ""
  replicas: 1
  # Above `replicas`, the pool scales on the hub's metric tempoact_model_demand_workers.
  maxReplicas: 0
  # How full scaling keeps the workers. The rest is room for new, moved and recovering sessions.
  targetLoad: 0.8
  # How long a worker has to download, load and compile its model.
  startupSeconds: 1800
  # How long a leaving worker serves the sessions that have nowhere to go. 0 means until
  # its successor can be ready: startupSeconds, and 600 more to get a node and the image.
  graceSeconds: 0
  resources:
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # The home folder, which holds downloaded weights and compiled kernels. With a
  # persistentVolumeClaim that all workers can write to, only the first one has to make them.
  cache:
    emptyDir: {}
  env: []
  volumes: []
  volumeMounts: []

{{- range $hub := fromJsonArray (include "tempoact.hubs" .) }}
{{- range $name, $_ := $.Values.pools }}
{{- $pool := fromYaml (include "tempoact.pool" (list $ $name)) }}
{{- $labels := include "tempoact.workerLabels" (list $hub $name) }}
{{- $workers := printf "%s-%s-workers%s" $.Release.Name $name $hub.suffix }}
{{- $scales := gt (int $pool.maxReplicas) (int $pool.replicas) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $workers }}
spec:
  {{- if not $scales }}
  replicas: {{ int $pool.replicas }}
  {{- else }}
  {{- /* Until the autoscaler has taken the field over from Helm, leaving it out would set it to 1. */}}
  {{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace $workers }}
  {{- $isOurs := false }}
  {{- range dig "metadata" "managedFields" list $live }}
    {{- $isOurs = or $isOurs (and (eq .manager "helm") (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas")) }}
  {{- end }}
  {{- if $isOurs }}
  replicas: {{ int (max $live.spec.replicas $pool.replicas) }}
  {{- end }}
  {{- end }}
  # An old worker leaves only once a new one can take its sessions, which takes a spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: {{ int $pool.replacementSeconds }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/key: {{ sha256sum $.Values.keys.worker | quote }}
    spec:
      {{- include "tempoact.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pool.graceSeconds 5 }}
      nodeSelector: {{ toJson $pool.nodeSelector }}
      tolerations: {{ toJson $pool.tolerations }}
      containers:
        - name: worker
          image: {{ $pool.image | default $.Values.image | quote }}
          args:
            - worker
            # One that turned to another hub would never come back, and leave its own without.
            - --join=tcp://{{ $hub.service }}:5870
            - --key=/etc/tempoact/worker.key
            - --pool={{ $name }}
            - --upgrade
            - --grace={{ int $pool.graceSeconds }}
            - --probe-bind=0.0.0.0:5871
            - --log-format=json
            {{- range $pool.args }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson (prepend $pool.env (dict "name" "TORCHINDUCTOR_CACHE_DIR" "value" "/home/tempoact/inductor")) }}
          ports:
            - {name: probes, containerPort: 5871}
          {{- include "tempoact.container" $ | nindent 10 }}
          startupProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ max 1 (div $pool.startupSeconds 5) }}
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $pool.resources }}
          volumeMounts:
            - {name: key, mountPath: /etc/tempoact, readOnly: true}
            - {name: cache, mountPath: /home/tempoact}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}  # NCCL needs more than a container's 64 MB
            {{- range $pool.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: key
          secret:
            secretName: {{ $.Release.Name }}-worker
            defaultMode: 288  # 0440
        - {{ toJson (merge (dict "name" "cache") $pool.cache) }}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- range $pool.volumes }}
        - {{ toJson . }}
        {{- end }}
---
# When nodes are drained, the other workers must stay to take the sessions.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $workers }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- if $scales }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $workers }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $workers }}}
  minReplicas: {{ int $pool.replicas }}
  maxReplicas: {{ int $pool.maxReplicas }}
  metrics:
    - type: Object
      object:
        describedObject: {apiVersion: v1, kind: Service, name: {{ $.Release.Name }}-metrics{{ $hub.suffix }}}
        metric:
          name: tempoact_model_demand_workers
          selector:
            matchLabels: {model: {{ quote $name }}}
        target: {type: AverageValue, averageValue: {{ quote $pool.targetLoad }}}
  behavior:
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
{{- end }}
{{- end }}

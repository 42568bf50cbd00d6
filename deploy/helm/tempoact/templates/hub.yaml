{{- $files := include "tempoact.hubFiles" . }}
{{- $config := fromToml (include "tempoact.text" .Values.config) }}
{{- $store := include "tempoact.store" . }}
{{- $hubs := fromJsonArray (include "tempoact.hubs" .) }}
{{- $several := gt (len $hubs) 1 }}
{{- range $hub := $hubs }}
{{- $labels := include "tempoact.hubLabels" $hub }}
{{- with $ }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-hub{{ $hub.suffix }}
spec:
  # A worker serves one hub, so two must never stand behind the address that it joins.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
        app.kubernetes.io/part-of: {{ quote .Release.Name }}
      annotations:
        # The hub reads its files only when it starts.
        checksum/files: {{ sha256sum (print $files $store) | quote }}
    spec:
      {{- include "tempoact.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.hub.nodeSelector }}
      tolerations: {{ toJson .Values.hub.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "tempoact.allHubsLabels" . | nindent 20 }}
      containers:
        - name: hub
          image: {{ quote .Values.image }}
          args:
            - serve
            - --config=/etc/tempoact/hub.toml
            - --keys=/etc/tempoact/keys
            - --bind=tcp://0.0.0.0:5870
            - --workers=0
            - --probe-bind=0.0.0.0:5871
            - --set=metrics_bind=0.0.0.0:9464
            # The network policies guard both.
            - --set=insecure_metrics=true
            - --set=trusted_network={{ dig "trusted_network" true $config }}
            {{- range $name, $_ := .Values.pools }}
            {{- if not (or $config.recovery_timeout_s (dig "models" $name "recovery_timeout_s" 0 $config)) }}
            {{- $pool := fromYaml (include "tempoact.pool" (list $ $name)) }}
            # Sessions wait for a lost worker's successor.
            - --set={{ if $config.models }}models.{{ $name }}.{{ end }}recovery_timeout_s={{ int $pool.replacementSeconds }}
            {{- end }}
            {{- end }}
            - --log-format=json
          env:
            - name: TEMPOACT_STORE
              {{- if $store }}
              valueFrom:
                secretKeyRef: {name: {{ .Release.Name }}-store, key: address}
              {{- else }}
              value: /var/lib/tempoact/store
              {{- end }}
          ports:
            - {name: hub, containerPort: 5870}
            - {name: probes, containerPort: 5871}
            - {name: metrics, containerPort: 9464}
            {{- range $name, $port := .Values.hub.ports }}
            - {name: {{ quote $name }}, containerPort: {{ $port }}}
            {{- end }}
          {{- include "tempoact.container" . | nindent 10 }}
          readinessProbe:
            # A hub without workers leaves new clients to the others, or else has them wait.
            httpGet: {path: {{ ternary "/readyz" "/healthz" $several }}, port: probes}
            periodSeconds: 1
            timeoutSeconds: 5
          resources: {{ toJson .Values.hub.resources }}
          volumeMounts:
            - {name: files, mountPath: /etc/tempoact, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if not $store }}
            - {name: store, mountPath: /var/lib/tempoact}
            {{- end }}
      volumes:
        - name: files
          secret:
            secretName: {{ .Release.Name }}-hub
            defaultMode: 288  # 0440
            items:
              {{- range $path, $_ := fromJson $files }}
              - {key: {{ sha1sum $path | quote }}, path: {{ quote $path }}}
              {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if not $store }}
        {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (print .Release.Name "-store")) }}
        - {{ toJson (merge (dict "name" "store") (.Values.hub.volume | default $claim)) }}
        {{- end }}
---
# For this hub's workers and operators.
apiVersion: v1
kind: Service
metadata:
  name: {{ $hub.service }}
spec:
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: hub, port: 5870}
---
# A Service of its own, so that a load balancer for the hub does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics{{ $hub.suffix }}
  labels: {{- $labels | nindent 4 }}
    job: tempoact  # which the alerts look for, and Prometheus copies to each series
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
spec:
  publishNotReadyAddresses: true
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 9464}
---
{{- end }}
{{- end }}
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-hub
spec:
  type: {{ .Values.hub.serviceType }}
  {{- if $several }}
  sessionAffinity: ClientIP  # only a named session can go on at another hub
  {{- end }}
  selector: {{- include "tempoact.allHubsLabels" . | nindent 4 }}
  ports:
    - {name: hub, port: 5870}
    {{- range $name, $port := .Values.hub.ports }}
    - {name: {{ quote $name }}, port: {{ $port }}}
    {{- end }}

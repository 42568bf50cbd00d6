{{- $files := include "tempoact.hubFiles" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-hub
spec:
  # Hubs do not share sessions, so two must never stand behind one address.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tempoact.hubLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tempoact.hubLabels" . | nindent 8 }}
      annotations:
        # The hub reads its files only when it starts.
        checksum/files: {{ sha256sum $files | quote }}
    spec:
      {{- include "tempoact.pod" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.hub.nodeSelector }}
      tolerations: {{ toJson .Values.hub.tolerations }}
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
            - --set=trusted_network={{ dig "trusted_network" true (fromToml (include "tempoact.text" .Values.config)) }}
            - --log-format=json
          ports:
            - {name: hub, containerPort: 5870}
            - {name: probes, containerPort: 5871}
            - {name: metrics, containerPort: 9464}
            {{- range $name, $port := .Values.hub.ports }}
            - {name: {{ quote $name }}, containerPort: {{ $port }}}
            {{- end }}
          {{- include "tempoact.container" . | nindent 10 }}
          readinessProbe:
            # /readyz waits for a worker, which can join only through a ready Service.
            httpGet: {path: /healthz, port: probes}
            periodSeconds: 1
            timeoutSeconds: 5
          resources: {{ toJson .Values.hub.resources }}
          volumeMounts:
            - {name: files, mountPath: /etc/tempoact, readOnly: true}
            - {name: tmp, mountPath: /tmp}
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
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-hub
spec:
  type: {{ .Values.hub.serviceType }}
  selector: {{- include "tempoact.hubLabels" . | nindent 4 }}
  ports:
    - {name: hub, port: 5870}
    {{- range $name, $port := .Values.hub.ports }}
    - {name: {{ quote $name }}, port: {{ $port }}}
    {{- end }}
---
# A Service of its own, so that a load balancer for the hub does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "tempoact.hubLabels" . | nindent 4 }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9464"
spec:
  selector: {{- include "tempoact.hubLabels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464}

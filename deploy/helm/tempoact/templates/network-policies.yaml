apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-hub
spec:
  podSelector:
    matchLabels: {{- include "tempoact.hubLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tempoact
              app.kubernetes.io/instance: {{ quote .Release.Name }}
      ports:
        - port: hub
    - from: {{ toJson .Values.hub.clientsFrom }}
      ports:
        - port: hub
        {{- range $name, $_ := .Values.hub.ports }}
        - port: {{ quote $name }}
        {{- end }}
    {{- with .Values.hub.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: metrics
    {{- end }}
{{- range $name, $_ := .Values.pools }}
{{- $labels := include "tempoact.workerLabels" (list $ $name) }}
---
# NCCL and Gloo carry states in the clear, on any port, so only a pool's own workers may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $name }}-workers
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $labels | nindent 14 }}
{{- end }}

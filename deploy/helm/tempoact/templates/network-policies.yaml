{{- range $hub := fromJsonArray (include "tempoact.hubs" .) }}
{{- with $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-hub{{ $hub.suffix }}
spec:
  podSelector:
    matchLabels: {{- include "tempoact.hubLabels" $hub | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: tempoact
              app.kubernetes.io/instance: {{ quote $hub.instance }}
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
{{- $labels := include "tempoact.workerLabels" (list $hub $name) }}
---
# NCCL and Gloo carry states in the clear, on any port, so only a pool's own workers may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ $name }}-workers{{ $hub.suffix }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- $labels | nindent 14 }}
{{- end }}
{{- end }}
{{- end }}

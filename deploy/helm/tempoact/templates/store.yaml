{{- $store := include "tempoact.store" . }}
{{- if $store }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-store
data:
  address: {{ b64enc $store | quote }}
{{- else if not .Values.hub.volume }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-store
  annotations:
    helm.sh/resource-policy: keep  # named sessions are never deleted unasked
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ .Values.hub.volumeSize | default "20Gi" | quote }}}
{{- end }}

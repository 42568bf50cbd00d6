# The config is here too, because it can hold a bridge's token.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-hub
data:
  {{- range $path, $text := fromJson (include "tempoact.hubFiles" .) }}
  {{ sha1sum $path | quote }}: {{ b64enc (toString $text) | quote }}  {{- /* a Secret's key cannot be a path */}}
  {{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-worker
data:
  worker.key: {{ b64enc .Values.keys.worker | quote }}

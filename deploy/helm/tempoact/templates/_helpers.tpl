{{/* A pool's settings, as YAML. It takes the root and the pool's name. */}}
{{- define "tempoact.pool" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}
{{- $pool := deepCopy $root.Values.poolDefaults }}
{{- range $key, $value := index $root.Values.pools $name }}
  {{- if not (hasKey $pool $key) }}
    {{- fail (printf "pools.%s has the unknown key %q" $name $key) }}
  {{- end }}
  {{- $_ := set $pool $key $value }}
{{- end }}
{{- /* A new Pod also has to get a node, and pull its image. */}}
{{- $_ := set $pool "replacementSeconds" (add $pool.startupSeconds 600) }}
{{- if not $pool.graceSeconds }}
  {{- $_ := set $pool "graceSeconds" $pool.replacementSeconds }}
{{- end }}
{{- toYaml $pool }}
{{- end }}

{{/* The hubs, as JSON. The first has no suffix, so that adding others renames nothing. */}}
{{- define "tempoact.hubs" -}}
{{- $hubs := list }}
{{- range $index := until (int (.Values.hub.replicas | default 1)) }}
  {{- $suffix := ternary "" (printf "-%d" (add1 $index)) (eq $index 0) }}
  {{- $service := printf "%s-hub-%d" $.Release.Name (add1 $index) }}
  {{- $hubs = append $hubs (dict "suffix" $suffix "instance" (print $.Release.Name $suffix) "service" $service) }}
{{- end }}
{{- toJson $hubs }}
{{- end }}

{{/* Of one hub. */}}
{{- define "tempoact.hubLabels" -}}
app.kubernetes.io/name: tempoact
app.kubernetes.io/instance: {{ quote .instance }}
app.kubernetes.io/component: hub
{{- end }}

{{- define "tempoact.allHubsLabels" -}}
app.kubernetes.io/part-of: {{ quote .Release.Name }}
app.kubernetes.io/component: hub
{{- end }}

{{/* It takes a hub and the pool's name. */}}
{{- define "tempoact.workerLabels" -}}
app.kubernetes.io/name: tempoact
app.kubernetes.io/instance: {{ quote (index . 0).instance }}
app.kubernetes.io/component: worker
tempoact/pool: {{ index . 1 | quote }}
{{- end }}

{{/* PostgreSQL's address, or nothing. */}}
{{- define "tempoact.store" }}{{ include "tempoact.text" (.Values.hub.store | default "") | trim }}{{ end }}

{{/* What every Pod has. These settings pass the "restricted" Pod Security Standard. */}}
{{- define "tempoact.pod" -}}
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "tempoact.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
livenessProbe:
  httpGet: {path: /healthz, port: probes}
  # A model call that holds the GIL delays the answer, and may take 30 s by default.
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}

{{/* A file's text, without the byte order mark that an editor may have added. */}}
{{- define "tempoact.text" }}{{ toString . | trimPrefix "\ufeff" }}{{ end }}

{{/* The hub's files, as a JSON object from their paths to their text. */}}
{{- define "tempoact.hubFiles" -}}
{{- $workerKey := fromJson (include "tempoact.text" .Values.keys.worker) }}
{{- $files := dict "hub.toml" .Values.config "keys/hub.key" .Values.keys.hub }}
{{- $_ := set $files "keys/allowed/worker/worker.pub" (toString $workerKey.public) }}
{{- with .Values.hub.storeCa }}
  {{- $_ := set $files "db-ca.crt" (include "tempoact.text" .) }}
{{- end }}
{{- range $role, $keys := .Values.allowed }}
  {{- range $name, $key := $keys }}
    {{- $_ := set $files (printf "keys/allowed/%s/%s.pub" $role $name) $key }}
  {{- end }}
{{- end }}
{{- toJson $files }}
{{- end }}

{{- /* Mistakes that would otherwise show only as a Pod that keeps restarting. */}}
{{- $_ := required "set image to one built from deploy/Containerfile" .Values.image }}
{{- range $name := list "hub" "worker" }}
  {{- if not (fromJson (include "tempoact.text" (index $.Values.keys $name))).secret }}
    {{- fail (printf "give the key file with --set-file keys.%s=keys/%s.key" $name $name) }}
  {{- end }}
{{- end }}
{{- range $role, $keys := .Values.allowed }}
  {{- if not (has $role (list "client" "operator" "worker")) }}
    {{- fail (printf "allowed has the unknown role %q" $role) }}
  {{- end }}
  {{- range $name, $key := $keys }}
    {{- if not (regexMatch `^\s*\S{40}\s*$` (include "tempoact.text" $key)) }}
      {{- fail (printf "allowed.%s.%s must be the 40 characters of a .pub file" $role $name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $_ := required "set config to the hub's config, as TOML text" .Values.config }}
{{- $config := fromToml (include "tempoact.text" .Values.config) }}
{{- with $config.Error }}{{ fail (printf "config is not TOML: %s" .) }}{{ end }}
{{- $models := keys ($config.models | default (dict "default" dict)) | sortAlpha }}
{{- if ne (toJson $models) (toJson (keys .Values.pools | sortAlpha)) }}
  {{- fail (printf "pools needs one entry for each of the config's models: %s" (join ", " $models)) }}
{{- end }}
{{- range $name, $table := $config.models }}
  {{- if not (regexMatch "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$" $name) }}
    {{- fail (printf "the model %q needs a name of lower-case letters, digits and dashes" $name) }}
  {{- end }}
  {{- if or $table.workers $table.min_workers $table.max_workers }}
    {{- fail (printf "models.%s would start workers in the hub's Pod; use pools.%s.replicas" $name $name) }}
  {{- end }}
{{- end }}
{{- if or $config.min_workers $config.max_workers }}
  {{- fail "min_workers and max_workers would start workers in the hub's Pod; use a pool's maxReplicas" }}
{{- end }}
{{- range $name := list "groot" "lerobot" "openpi" }}
  {{- $bind := dig $name "bind" "localhost" $config }}
  {{- if not (or $config.insecure (regexMatch `^(\w+://)?(localhost|127\.|\[::1\])` $bind)) }}
    {{- fail (printf "the protocol of [%s] is plain text; allow that with insecure = true in config" $name) }}
  {{- end }}
{{- end }}

{{- $store := include "tempoact.store" . }}
{{- if $config.store }}
  {{- fail "give PostgreSQL's address as hub.store, and not in config; SQLite needs no setting" }}
{{- end }}
{{- if and $store (not (regexMatch "^postgres(ql)?://" $store)) }}
  {{- fail "hub.store must start with postgresql://" }}
{{- end }}
{{- if not (regexMatch "^[1-9][0-9]*$" (toString (dig "replicas" 1 .Values.hub))) }}
  {{- fail "hub.replicas must be a whole number from 1" }}
{{- end }}
{{- if and (gt (int .Values.hub.replicas) 1) (not $store) }}
  {{- fail "several hubs must share a store: set hub.store to the address of a PostgreSQL database" }}
{{- end }}

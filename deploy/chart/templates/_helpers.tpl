{{/* Short enough for a Service, with a role after it. */}}
{{- define "kvxferd.name" -}}
{{ .Release.Name | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "kvxferd.selector" -}}
app.kubernetes.io/name: kvxferd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvxferd.labels" -}}
{{ include "kvxferd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* After `helm upgrade --reuse-values`, a release may have no `router` at all. */}}
{{- define "kvxferd.hasRouter" -}}
{{- if (.Values.router).enabled }}true{{ end }}
{{- end }}

{{/* Takes a role's values. Without the field, an upgrade leaves an autoscaler's number alone. */}}
{{- define "kvxferd.replicas" -}}
{{- if not (kindIs "invalid" .replicas) }}replicas: {{ int .replicas }}{{ end }}
{{- end }}

{{- define "kvxferd.diskPath" }}/var/cache/kvxferd/pool{{ end }}

{{/* The rest take a dict of `root` and `role`. */}}

{{/* The value named `key`, with the role's own merged over it. */}}
{{- define "kvxferd.merged" -}}
{{- $own := get (get .root.Values .role) .key | default dict }}
{{- mergeOverwrite (deepCopy (get .root.Values .key | default dict)) (deepCopy $own) | toYaml }}
{{- end }}

{{/* Also takes the chart's own `annotations`. */}}
{{- define "kvxferd.podMetadata" -}}
{{- $labels := include "kvxferd.merged" (dict "root" .root "role" .role "key" "podLabels") | fromYaml }}
{{- $labels = mergeOverwrite (include "kvxferd.labels" .root | fromYaml) $labels }}
{{- $_ := set $labels "app.kubernetes.io/component" .role }}
{{- $theirs := include "kvxferd.merged" (dict "root" .root "role" .role "key" "podAnnotations") | fromYaml }}
{{- dict "labels" $labels "annotations" (mergeOverwrite .annotations $theirs) | toYaml }}
{{- end }}

{{- define "kvxferd.config" -}}
{{- $values := .root.Values }}
{{- $any := ternary "[::]" "0.0.0.0" $values.ipv6 }}
{{- $auth := dict "secret_file" "/etc/kvxferd/auth/secret" }}
{{- if $values.auth.tls }}
{{- $_ := required "auth.tls needs auth.existingSecret" $values.auth.existingSecret }}
{{- $auth = dict "tls_cert_file" "/etc/kvxferd/auth/tls.crt" "tls_key_file" "/etc/kvxferd/auth/tls.key" "tls_ca_file" "/etc/kvxferd/auth/ca.crt" }}
{{- end }}
{{- $ours := dict "socket" "/run/kvxferd/kvxferd.sock" "auth" $auth }}
{{- $_ := set $ours "listen" (printf "%s:7440" (ternary $any "127.0.0.1" (eq .role "prefill"))) }}
{{- $_ := set $ours "metrics" (dict "listen" (printf "%s:9440" $any)) }}
{{- $_ := set $ours "queue" (dict "path" "/run/queue-key") }}
{{- $theirs := include "kvxferd.merged" (dict "root" .root "role" .role "key" "config") | fromYaml }}
{{- if ne (($theirs.direct).library | default "none") "none" }}
{{- if $values.auth.tls }}{{ fail "the direct path does not encrypt: turn off auth.tls or config.direct" }}{{ end }}
{{- if and $values.networkPolicy.enabled (not $values.networkPolicy.allPortsBetweenPods) }}
{{- fail "the direct path's library chooses its own ports: set networkPolicy.allPortsBetweenPods" }}
{{- end }}
{{- end }}
{{- if and ($theirs.pool).disk_bytes (not ($theirs.pool).disk_path) }}
{{- /* The daemon makes this folder, and so owns it. */}}
{{- $_ := set $ours "pool" (dict "disk_path" (include "kvxferd.diskPath" .)) }}
{{- end }}
{{- mergeOverwrite $theirs $ours | toYaml }}
{{- end }}

{{/* How long a container's startup probe lets it start. The defaults are Kubernetes'. */}}
{{- define "kvxferd.startSeconds" -}}
{{- $probe := .startupProbe | default dict }}
{{- $tries := ternary ($probe.failureThreshold | default 3) 0 (not (empty $probe)) }}
{{- add ($probe.initialDelaySeconds | default 0) (mul $tries ($probe.periodSeconds | default 10)) }}
{{- end }}

{{/* The rest take a dict of `root` and `role`. */}}

{{- define "kvxferd.progressSeconds" -}}
{{- $seconds := 600 }}
{{- range $key := list "sidecar" "engine" }}
{{- $container := include "kvxferd.merged" (dict "root" $.root "role" $.role "key" $key) | fromYaml }}
{{- $seconds = add $seconds (include "kvxferd.startSeconds" $container) }}
{{- end }}
{{- (get .root.Values .role).progressDeadlineSeconds | default $seconds | int }}
{{- end }}

{{/* Leaving the router, the engine's drain, the daemon's drain, and 10 to exit. */}}
{{- define "kvxferd.stopSeconds" -}}
{{- $engine := include "kvxferd.merged" (dict "root" .root "role" .role "key" "engine") | fromYaml }}
{{- $words := concat ($engine.command | default list) (include "kvxferd.engineArgs" $engine | fromYamlArray) }}
{{- $flag := regexFindAll "--shutdown[-_]timeout[= ][0-9]+" (join " " $words) -1 | last | default "30" }}
{{- $daemon := include "kvxferd.config" . | fromYaml | dig "drain_timeout_seconds" 20 | ceil }}
{{- add (int .root.Values.leaveSeconds) (regexFind "[0-9]+$" $flag) $daemon 10 }}
{{- end }}

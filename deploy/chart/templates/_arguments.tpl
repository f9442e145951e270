{{/* A map of options as the items of a YAML list of words. */}}
{{- define "kvxferd.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
- {{ printf (ternary "--%s" "--no-%s" $value) $name | quote }}
{{- else if kindIs "slice" $value }}
- {{ printf "--%s" $name | quote }}
{{- range $value }}
- {{ ternary . (toRawJson .) (kindIs "string" .) | quote }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
- {{ printf "--%s=%s" $name (ternary $value (toRawJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/*
An engine's `args`, `options` and `extraArgs`, as one YAML list. An option takes the place of its
flag in `args`. If it is a map, it is merged over that flag's JSON.
*/}}
{{- define "kvxferd.engineArgs" -}}
{{- $options := deepCopy (.options | default dict) }}
{{- range $name, $_ := pick $options "host" "port" }}
{{- fail (printf "engine.options.%s is the chart's to set: use enginePort and ipv6" $name) }}
{{- end }}
{{- $flag := "" }}
{{- range $word := .args }}
{{- $value := toString $word }}
{{- $whole := false }}
{{- if hasPrefix "-" $value }}
{{- $whole = contains "=" $value }}
{{- $parts := splitn "=" 2 $value }}
{{- $flag = trimPrefix "--" $parts._0 | replace "_" "-" }}
{{- $value = $parts._1 | default "" }}
{{- end }}
{{- $option := index $options $flag }}
{{- if kindIs "invalid" $option }}
- {{ toJson $word }}
{{- else if and (kindIs "map" $option) (hasPrefix "{" $value) }}
{{- $_ := set $options $flag (mergeOverwrite (mustFromJson $value) $option) }}
{{- end }}
{{- if or $whole (kindIs "bool" $option) }}{{ $flag = "" }}{{ end }}
{{- end }}
{{- include "kvxferd.flags" $options }}
{{- range .extraArgs }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* After `helm upgrade --reuse-values`, a release may have no such value. */}}
{{- define "kvxferd.framework" -}}
{{ .Values.framework | default "vllm" }}
{{- end }}

{{- define "kvxferd.routerArgs" -}}
{{- $options := dict }}
{{- range $name, $value := .Values.router.options }}
{{- if regexMatch "^(host|port|kv-connector|prefill|decode|.*selector|prometheus-.*|service-discovery.*|(vllm-)?pd-.*)$" $name }}
{{- fail (printf "router.options.%s is the chart's to set: it decides the router's addresses, connector and discovery" $name) }}
{{- end }}
{{- if ne (toJson $value) "false" }}{{ $_ := set $options $name $value }}{{ end }}
{{- end }}
{{- if eq (include "kvxferd.framework" .) "sglang" }}
- --pd-disaggregation
{{- else }}
- --vllm-pd-disaggregation
{{- /* As "mooncake" it would ask for engine ids only at its start, when it knows of no pod. */}}
- --kv-connector=nixl
{{- end }}
- --host={{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}
- --port=8000
- {{ printf "--prometheus-host=%s" (ternary "::" "0.0.0.0" .Values.ipv6) | quote }}
- --prometheus-port=29000
- --service-discovery
- --service-discovery-namespace={{ .Release.Namespace }}
- --service-discovery-port={{ int .Values.enginePort }}
{{- range $role := list "prefill" "decode" }}
- --{{ $role }}-selector
{{- range $label, $value := include "kvxferd.selector" $ | fromYaml }}
- {{ $label }}={{ $value }}
{{- end }}
- app.kubernetes.io/component={{ $role }}
{{- end }}
{{- include "kvxferd.flags" $options }}
{{- end }}

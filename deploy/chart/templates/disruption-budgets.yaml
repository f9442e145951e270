{{- $roles := list "prefill" "decode" }}
{{- if include "kvxferd.hasRouter" . }}{{ $roles = append $roles "router" }}{{ end }}
{{- range $role := $roles }}
{{- $budget := include "kvxferd.merged" (dict "root" $ "role" $role "key" "disruptionBudget") | fromYaml }}
{{- if $budget.enabled }}
{{- $own := pick ((get $.Values $role).disruptionBudget | default dict) "minAvailable" "maxUnavailable" }}
{{- $limit := coalesce $own (pick $budget "minAvailable" "maxUnavailable") (dict "maxUnavailable" 1) }}
{{- if gt (len $limit) 1 }}{{ fail "a disruptionBudget takes minAvailable or maxUnavailable, not both" }}{{ end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvxferd.name" $ }}-{{ $role }}
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
spec:
  {{- toYaml $limit | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvxferd.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
{{- end }}
{{- end }}

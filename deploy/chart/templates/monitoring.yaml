{{- $name := include "kvxferd.name" . }}
{{- $labels := mergeOverwrite (include "kvxferd.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvxferd.selector" . | nindent 6 }}
  jobLabel: app.kubernetes.io/name  # gives job="kvxferd", which the alerts expect
  podMetricsEndpoints:
    - {port: kvxferd-metrics, interval: 15s}
    {{- /* Jobs of their own, or an engine that is loading its model would count as a daemon that is down. */}}
    {{- if .Values.monitoring.engineMetrics }}
    - port: engine
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "kvxferd.framework" . }}}
        - {action: replace, targetLabel: role, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]}
    {{- end }}
    {{- if include "kvxferd.hasRouter" . }}
    - port: router-metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "kvxferd.framework" . }}-router}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- mergeOverwrite (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  kvxferd.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}

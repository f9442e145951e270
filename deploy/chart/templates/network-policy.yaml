{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvxferd.name" $ | quote }}
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvxferd.selector" $ | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: NotIn, values: [router]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvxferd.selector" $ | nindent 14 }}
    {{- if not .allPortsBetweenPods }}
              app.kubernetes.io/component: decode
      ports: [{port: 7440}]
    {{- end }}
    {{- if include "kvxferd.hasRouter" $ }}
    - from:
        - podSelector:
            matchLabels: {{- include "kvxferd.selector" $ | nindent 14 }}
              app.kubernetes.io/component: router
      ports: [{port: {{ int $.Values.enginePort }}}]
    {{- end }}
    {{- /* A rule with an empty `from` would admit everybody. */}}
    {{- with .engineFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ int $.Values.enginePort }}}]
    {{- end }}
    {{- with .metricsFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - {port: 9440}
        {{- if and $.Values.monitoring.podMonitor $.Values.monitoring.engineMetrics }}
        - {port: {{ int $.Values.enginePort }}}
        {{- end }}
    {{- end }}
{{- if include "kvxferd.hasRouter" $ }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvxferd.name" $ }}-router
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvxferd.selector" $ | nindent 6 }}
      app.kubernetes.io/component: router
  policyTypes: [Ingress]
  ingress:
    {{- /* A release that names only engineFrom keeps out whom it kept out before it had a router. */}}
    {{- with ternary .routerFrom .engineFrom (kindIs "slice" .routerFrom) }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 8000}]
    {{- end }}
    {{- with .metricsFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 29000}]
    {{- end }}
{{- end }}
{{- end }}
{{- end }}

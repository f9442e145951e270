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
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "kvxferd.selector" $ | nindent 14 }}
    {{- if not .allPortsBetweenPods }}
              app.kubernetes.io/component: decode
      ports: [{port: 7440}]
    {{- end }}
    {{- /* A rule with an empty `from` would admit everybody. */}}
    {{- with .engineFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ int $.Values.enginePort }}}]
    {{- end }}
    {{- with .metricsFrom }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 9440}]
    {{- end }}
{{- end }}
{{- end }}

{{- if not .Values.auth.existingSecret }}
{{- $name := printf "%s-auth" (include "kvxferd.name" .) }}
{{- $kept := dig "data" "secret" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" . | nindent 4 }}
data:
  secret: {{ $kept | default (randAlphaNum 64 | b64enc) | quote }}
{{- end }}

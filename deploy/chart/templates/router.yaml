{{- if include "kvxferd.hasRouter" . }}
{{- $name := printf "%s-router" (include "kvxferd.name" .) }}
{{- $router := .Values.router }}
{{- $engine := include "kvxferd.merged" (dict "root" . "role" "decode" "key" "engine") | fromYaml }}
{{- $shared := include "kvxferd.merged" (dict "root" . "role" "decode" "key" "pod") | fromYaml }}
{{- $inherited := pick $shared "imagePullSecrets" "tolerations" }}
{{- with pick ($shared.nodeSelector | default dict) "kubernetes.io/arch" }}
{{- $_ := set $inherited "nodeSelector" . }}
{{- end }}
{{- $pod := mergeOverwrite $inherited $router.pod }}
{{- $container := deepCopy $router.container }}
{{- $_ := set $container "image" ($container.image | default $engine.image) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" . | nindent 4 }}
  {{- with $router.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "kvxferd.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:
    - {name: http, port: {{ int $router.service.port }}, targetPort: router}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" . | nindent 4 }}
spec:
  {{- include "kvxferd.replicas" $router | nindent 2 }}
  {{- $prefill := include "kvxferd.progressSeconds" (dict "root" . "role" "prefill") }}
  # A router is ready only once both roles are.
  progressDeadlineSeconds: {{ max $prefill (include "kvxferd.progressSeconds" (dict "root" . "role" "decode")) }}
  selector:
    matchLabels: {{- include "kvxferd.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  template:
    metadata: {{- include "kvxferd.podMetadata" (dict "root" . "role" "router" "annotations" dict) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      {{- if not (hasKey $pod "topologySpreadConstraints") }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvxferd.selector" . | nindent 14 }}
              app.kubernetes.io/component: router
      {{- end }}
      {{- with omit $pod "containers" "serviceAccountName" "automountServiceAccountToken" "enableServiceLinks" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      containers:
        - name: router
          args: {{- include "kvxferd.routerArgs" . | fromYamlArray | toYaml | nindent 12 }}
          env:
            # CUDA's images ask for all of a node's GPUs.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- with $container.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: router, containerPort: 8000}
            - {name: router-metrics, containerPort: 29000}
          {{- omit $container "env" | toYaml | nindent 10 }}
        {{- with $pod.containers }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}

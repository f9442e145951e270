{{- range $role := list "prefill" "decode" }}
{{- $name := printf "%s-%s" (include "kvxferd.name" $) $role }}
{{- $config := include "kvxferd.config" (dict "root" $ "role" $role) }}
{{- $sidecar := include "kvxferd.merged" (dict "root" $ "role" $role "key" "sidecar") | fromYaml }}
{{- $engine := include "kvxferd.merged" (dict "root" $ "role" $role "key" "engine") | fromYaml }}
{{- $pod := include "kvxferd.merged" (dict "root" $ "role" $role "key" "pod") | fromYaml }}
{{- $_ := required "set engine.image to an image with the engine and the kvxferd package" $engine.image }}
{{- if has "$(MODEL)" ($engine.args | default list) }}
{{- $_ := required "set model to the model that the engines serve" $.Values.model }}
{{- end }}
{{- if not (hasKey $pod "terminationGracePeriodSeconds") }}
{{- $_ := set $pod "terminationGracePeriodSeconds" (include "kvxferd.stopSeconds" (dict "root" $ "role" $role) | int) }}
{{- end }}
{{- if and $.Values.leaveSeconds (not ($engine.lifecycle).preStop) }}
{{- $wait := dict "exec" (dict "command" (list "sleep" (int $.Values.leaveSeconds | toString))) }}
{{- $_ := set $engine "lifecycle" (set ($engine.lifecycle | default dict) "preStop" $wait) }}
{{- end }}
{{- $model := $.Values.modelVolume | default dict }}
{{- $hasDisk := eq (((fromYaml $config).pool).disk_path | default "") (include "kvxferd.diskPath" $) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
data:
  kvxferd.yaml: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
spec:
  selector: {{- include "kvxferd.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  ports:
    - {name: engine, port: {{ int $.Values.enginePort }}, targetPort: engine}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "kvxferd.labels" $ | nindent 4 }}
spec:
  {{- include "kvxferd.replicas" (get $.Values $role) | nindent 2 }}
  progressDeadlineSeconds: {{ include "kvxferd.progressSeconds" (dict "root" $ "role" $role) }}
  {{- with (get $.Values $role).strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "kvxferd.selector" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $role }}
  template:
    {{- $annotations := dict "checksum/config" (sha256sum $config) "kubectl.kubernetes.io/default-container" "engine" }}
    metadata: {{- include "kvxferd.podMetadata" (dict "root" $ "role" $role "annotations" $annotations) | nindent 6 }}
    spec:
      # A Service named kvxferd would put KVXFERD_* variables in the daemon's environment.
      enableServiceLinks: false
      {{- with omit $pod "volumes" "initContainers" "containers" "enableServiceLinks" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      initContainers:
        # It starts before the engine and stops after it.
        - name: kvxferd
          restartPolicy: Always
          image: {{ printf "%s:%s" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [serve]
          env:
            - {name: KVXFERD_CONFIG, value: /etc/kvxferd/config/kvxferd.yaml}
            {{- if eq $role "prefill" }}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVXFERD_ADVERTISE
              value: {{ ternary "[$(POD_IP)]:7440" "$(POD_IP):7440" $.Values.ipv6 | quote }}
            {{- end }}
            {{- with $sidecar.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: kvxferd-metrics, containerPort: 9440}
            {{- if eq $role "prefill" }}
            - {name: kvxferd-peers, containerPort: 7440}
            {{- end }}
          volumeMounts:
            - {name: kvxferd-socket, mountPath: /run/kvxferd}
            - {name: kvxferd-queue-key, mountPath: /run/queue-key, readOnly: true}
            - {name: kvxferd-config, mountPath: /etc/kvxferd/config, readOnly: true}
            - {name: kvxferd-auth, mountPath: /etc/kvxferd/auth, readOnly: true}
            - {name: kvxferd-tmp, mountPath: /tmp}
            {{- if $hasDisk }}
            - {name: kvxferd-pool, mountPath: {{ include "kvxferd.diskPath" $ | dir }}}
            {{- end }}
            {{- with $sidecar.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with omit $sidecar "env" "volumeMounts" }}{{ toYaml . | nindent 10 }}{{ end }}
        {{- with $pod.initContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      containers:
        - name: engine
          env:
            - {name: MODEL, value: {{ $.Values.model | quote }}}
            - {name: ENGINE_HOST, value: {{ ternary "::" "0.0.0.0" $.Values.ipv6 | quote }}}
            - {name: ENGINE_PORT, value: {{ int $.Values.enginePort | quote }}}
            {{- with concat ($engine.env | default list) ($engine.extraEnv | default list) }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: engine, containerPort: {{ int $.Values.enginePort }}}
            {{- with $engine.ports }}{{ toYaml . | nindent 12 }}{{ end }}
          volumeMounts:
            - {name: kvxferd-socket, mountPath: /run/kvxferd}
            - {name: shm, mountPath: /dev/shm}
            {{- with $.Values.queueKeyPath }}
            - {name: kvxferd-queue-key, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
            {{- if $model.source }}
            - {name: kvxferd-model, mountPath: {{ quote $model.mountPath }}, readOnly: {{ $model.readOnly }}}
            {{- end }}
            {{- with $engine.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with include "kvxferd.engineArgs" $engine | fromYamlArray }}
          args: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- omit $engine "args" "options" "extraArgs" "env" "extraEnv" "ports" "volumeMounts" | toYaml | nindent 10 }}
        {{- with $pod.containers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - {name: kvxferd-socket, emptyDir: {}}
        # A queue's key comes from a folder's device and inode, which all mounts of it share.
        - {name: kvxferd-queue-key, emptyDir: {}}
        - {name: kvxferd-tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $.Values.sharedMemory | quote }}}}
        - {name: kvxferd-config, configMap: {name: {{ $name }}}}
        - name: kvxferd-auth
          secret:
            secretName: {{ $.Values.auth.existingSecret | default (printf "%s-auth" (include "kvxferd.name" $)) | quote }}
            defaultMode: 288  # 0440
        {{- with deepCopy ($model.source | default dict) }}
        {{- /* The kubelet gives every file of a writable claim to fsGroup. */}}
        {{- with .persistentVolumeClaim }}{{ $_ := set . "readOnly" $model.readOnly }}{{ end }}
        - {{ set . "name" "kvxferd-model" | toJson }}
        {{- end }}
        {{- range $pod.volumes }}{{ if eq .name "kvxferd-pool" }}{{ $hasDisk = false }}{{ end }}{{ end }}
        {{- if $hasDisk }}
        - {name: kvxferd-pool, emptyDir: {}}
        {{- end }}
        {{- with $pod.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}

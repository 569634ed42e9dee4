{{- $name := .Release.Name | quote }}
{{- $pod := deepCopy (omit .Values.pod "volumes") }}
{{- /* Since GPU Operator 25.10, only this runtime class heeds NVIDIA_VISIBLE_DEVICES. Only GPU nodes have its handler. */}}
{{- if and (not (hasKey $pod "runtimeClassName")) (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia") }}
{{- $_ := set $pod "runtimeClassName" "nvidia" }}
{{- if and (not (hasKey $pod "nodeSelector")) (.Capabilities.APIVersions.Has "nvidia.com/v1/ClusterPolicy") }}
{{- $_ := set $pod "nodeSelector" (dict "nvidia.com/gpu.present" "true") }}
{{- end }}
{{- end }}
{{- if not $pod.runtimeClassName }}
{{- $_ := unset $pod "runtimeClassName" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}}
data:
  health.toml: {{ .Values.health | toJson }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: {{ $name }}}
spec:
  selector:
    matchLabels: {samestep/monitor: {{ $name }}}
  template:
    metadata:
      labels: {{ merge (dict "samestep/monitor" .Release.Name) .Values.podLabels | toJson }}
      # New settings restart it.
      annotations: {{ merge (dict "samestep/health" (sha256sum .Values.health)) .Values.podAnnotations | toJson }}
    spec:
      {{- with $pod }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      serviceAccountName: {{ $name }}
      containers:
        - name: samestep
          image: {{ .Values.image | quote }}
          command: [samestep, monitor, --node-name=$(NODE_NAME), --health=/etc/samestep/health.toml]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: SAMESTEP_MAX_DRAINS, value: {{ .Values.maxCordons | quote }}}
            # NVML for every GPU, without taking one.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            {{- with .Values.container.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: samestep-health, mountPath: /etc/samestep}
            {{- with .Values.container.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with omit .Values.container "env" "volumeMounts" }}
          {{- toYaml . | nindent 10 }}
          {{- end }}
      volumes:
        - {name: samestep-health, configMap: {name: {{ $name }}}}
        {{- with .Values.pod.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}

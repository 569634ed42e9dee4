{{- $pods := add .Values.nodes .Values.spares }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name | quote }}
  {{- if eq .Values.scheduler "kueue" }}
  labels:
    kueue.x-k8s.io/queue-name: {{ .Values.queue | quote }}
  {{- end }}
spec:
  completionMode: Indexed
  completions: {{ $pods }}
  parallelism: {{ $pods }}
  {{- if eq .Values.scheduler "kueue" }}
  suspend: true
  {{- end }}
  # A pod that leaves, or whose job has saved its step and stopped, exits 75 and is made anew.
  backoffLimit: {{ mul $pods 100 }}
  {{- if semverCompare ">=1.29.0-0" .Capabilities.KubeVersion.Version }}
  # With this, the wait for a new pod doubles with the exits of its own index, and not with those of all pods.
  backoffLimitPerIndex: {{ mul $pods 100 }}
  {{- end }}
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: samestep, operator: In, values: [1, 2]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    {{- include "samestep.pod" (dict "root" . "borrowed" false) | nindent 4 }}
{{- if and .Values.borrow .Values.namespaceOnly }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
data:
  pod.json: {{ include "samestep.pod" (dict "root" . "borrowed" true) | fromYaml | toJson | quote }}
{{- else if .Values.borrow }}
---
apiVersion: v1
kind: PodTemplate
metadata:
  name: {{ .Release.Name | quote }}
template:
  {{- include "samestep.pod" (dict "root" . "borrowed" true) | nindent 2 }}
{{- end }}
{{- if eq .Values.scheduler "volcano" }}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata:
  name: {{ .Release.Name | quote }}
spec:
  minMember: {{ .Values.nodes }}
  {{- with .Values.queue }}
  queue: {{ . | quote }}
  {{- end }}
  {{- with .Values.pod.priorityClassName }}
  priorityClassName: {{ . | quote }}
  {{- end }}
{{- end }}

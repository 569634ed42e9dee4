{{- /* Pods that can't see their node would never learn of an eviction that a budget refuses. */}}
{{- if ternary (not .Values.namespaceOnly) .Values.disruptionBudget (kindIs "invalid" .Values.disruptionBudget) }}
# An eviction waits until there is a spare.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name | quote }}
spec:
  minAvailable: {{ .Values.nodes }}
  selector:
    matchLabels:
      samestep/job: {{ .Release.Name | quote }}
{{- end }}

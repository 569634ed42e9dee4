{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  {{- with .Values.podMonitor.labels }}
  labels:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      samestep/job: {{ .Release.Name | quote }}
  podMetricsEndpoints:
    - port: samestep-page
      relabelings:
        # The alerts in deploy/prometheus expect one `job` for each training job, whose name begins with samestep.
        - {action: replace, targetLabel: job, replacement: {{ printf "samestep-%s-%s" .Release.Namespace .Release.Name | quote }}}
{{- end }}

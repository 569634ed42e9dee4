# The chart creates this, so that the pods need no permission for any other.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ .Release.Name | quote }}

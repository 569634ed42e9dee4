{{- $secret := lookup "v1" "Secret" .Release.Namespace .Release.Name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name | quote }}
data:
  token: {{ dig "data" "token" (randAlphaNum 64 | b64enc) $secret }}
---
# The chart creates this, so that the pods need no permission for any other.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ .Release.Name | quote }}

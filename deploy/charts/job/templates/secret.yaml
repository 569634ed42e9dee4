{{- if not .Values.tokenSecret }}
{{- $name := .Release.Name | quote }}
{{- $role := printf "%s:token" .Release.Name | quote }}
# The first pod puts a token in it, so that the chart renders the same every time.
apiVersion: v1
kind: Secret
metadata: {name: {{ $name }}}
{{- with dig "data" "token" "" (lookup "v1" "Secret" .Release.Namespace .Release.Name) }}
data:
  token: {{ . }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $role }}}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $role }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}

{{- $name := .Release.Name | quote }}
{{- $wide := printf "samestep-job:%s:%s" .Release.Namespace .Release.Name | quote }}
{{- $account := dict "kind" "ServiceAccount" "name" .Release.Name "namespace" .Release.Namespace | list | toJson }}
{{- $marks := not (kindIs "invalid" .Values.maxCordons) }}
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, patch]}
  {{- if .Values.borrow }}
  - {apiGroups: [""], resources: [{{ ternary "configmaps" "podtemplates" .Values.namespaceOnly }}], resourceNames: [{{ $name }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $account }}
{{- if not .Values.namespaceOnly }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $wide }}}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [watch]}
  {{- if $marks }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $wide }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $wide }}}
subjects: {{ $account }}
{{- end }}

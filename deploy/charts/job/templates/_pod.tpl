{{/* A pod's template. Takes the chart's context as `root`, and `borrowed`. */}}
{{- define "samestep.pod" -}}
{{- $values := .root.Values }}
{{- $name := .root.Release.Name }}
{{- $pod := deepCopy $values.pod }}
{{- if has $values.scheduler (list "volcano" "yunikorn") }}
{{- $_ := set $pod "schedulerName" $values.scheduler }}
{{- end }}
{{- /* One pod to a node, whatever other affinity is given. */}}
{{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (dict "samestep/job" $name)) }}
{{- $affinity := $pod.affinity | default dict }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- if $values.onePodPerNode }}
{{- $_ := set $anti $required (append (get $anti $required | default list) $apart) }}
{{- $_ := set $affinity "podAntiAffinity" $anti }}
{{- $_ := set $pod "affinity" $affinity }}
{{- end }}
{{- $labels := dict "samestep/job" $name }}
{{- $annotations := dict }}
{{- if eq $values.scheduler "volcano" }}
{{- $_ := set $annotations "scheduling.k8s.io/group-name" $name }}
{{- else if eq $values.scheduler "kueue" }}
{{- $_ := set $annotations "kueue.x-k8s.io/safe-to-forcefully-delete" "true" }}
{{- if .borrowed }}
{{- $_ := set $labels "kueue.x-k8s.io/queue-name" $values.queue }}
{{- end }}
{{- else if eq $values.scheduler "yunikorn" }}
{{- $_ := set $labels "applicationId" (printf "%s-%s" .root.Release.Namespace $name | trunc 63 | trimSuffix "-") }}
{{- with $values.queue }}
{{- $_ := set $labels "queue" . }}
{{- end }}
{{- if not .borrowed }}
{{- $resources := $values.container.resources | default dict }}
{{- $needs := dict }}
{{- range $resource, $amount := merge dict ($resources.requests | default dict) ($resources.limits | default dict) }}
{{- $_ := set $needs $resource (toString $amount) }}
{{- end }}
{{- /* Placeholders must land where the pods can. They keep apart by a label of their own: with the job's, each would repel the pod that is to take its place. */}}
{{- $gang := dict "name" "nodes" "minMember" (int $values.nodes) "minResource" $needs }}
{{- $gang = merge $gang (deepCopy (pick $values.pod "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints")) }}
{{- if $values.onePodPerNode }}
{{- $own := dict "samestep/placeholder" $name }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $own) }}
{{- $gangAffinity := $gang.affinity | default dict }}
{{- $gangAnti := $gangAffinity.podAntiAffinity | default dict }}
{{- $_ := set $gangAnti $required (append (get $gangAnti $required | default list) $term) }}
{{- $_ := set $gangAffinity "podAntiAffinity" $gangAnti }}
{{- $_ := set $gang "affinity" $gangAffinity }}
{{- $_ := set $gang "labels" $own }}
{{- end }}
{{- $_ := set $annotations "yunikorn.apache.org/task-group-name" "nodes" }}
{{- $_ := set $annotations "yunikorn.apache.org/task-groups" (list $gang | toJson) }}
{{- end }}
{{- end -}}
metadata:
  labels:
    {{- merge $labels $values.podLabels | toYaml | nindent 4 }}
  {{- with merge $annotations $values.podAnnotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- omit $pod "volumes" | toYaml | nindent 2 }}
  restartPolicy: Never
  serviceAccountName: {{ $name | quote }}
  terminationGracePeriodSeconds: {{ $values.graceSeconds }}
  containers:
    - name: samestep
      image: {{ $values.image | quote }}
      command:
        - samestep
        - run
        - --nnodes={{ $values.nodes }}
        - --rdzv-backend=kubernetes
        - --rdzv-id={{ $name }}
        - --rdzv-conf=spare_nodes={{ $values.spares }}{{ if not $values.borrow }},borrow=false{{ end }}
        {{- with $values.metricsPort }}
        - --status-page=0.0.0.0:{{ . }}
        {{- end }}
        - --shutdown-timeout={{ sub $values.graceSeconds 5 }}
      args:
        {{- /* The kubelet would expand $(NAME). */}}
        {{- range $values.args }}
        - {{ replace "$" "$$" . | toJson }}
        {{- end }}
      env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        {{- if $values.tokenSecret }}
        - {name: SAMESTEP_TOKEN, valueFrom: {secretKeyRef: {name: {{ $values.tokenSecret | quote }}, key: token}}}
        {{- else }}
        - {name: SAMESTEP_TOKEN, valueFrom: {secretKeyRef: {name: {{ $name | quote }}, key: token, optional: true}}}
        - {name: SAMESTEP_TOKEN_SECRET, value: {{ $name | quote }}}
        {{- end }}
        {{- with $values.domainLabel }}
        - {name: SAMESTEP_DOMAIN_LABEL, value: {{ . | quote }}}
        {{- end }}
        - {name: SAMESTEP_RUN_DIR, value: /samestep-runs/{{ $name }}}
        {{- if not (kindIs "invalid" $values.maxCordons) }}
        - {name: SAMESTEP_MAX_DRAINS, value: {{ $values.maxCordons | quote }}}
        {{- end }}
        {{- with $values.container.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumeMounts:
        - {name: samestep-runs, mountPath: /samestep-runs}
        - {name: samestep-shm, mountPath: /dev/shm}
        {{- with $values.container.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- $ports := $values.container.ports | default list }}
      {{- with $values.metricsPort }}
      {{- $ports = append $ports (dict "name" "samestep-page" "containerPort" (int .)) }}
      {{- end }}
      {{- with $ports }}
      ports:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with omit $values.container "env" "volumeMounts" "ports" }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
  volumes:
    - name: samestep-runs
      {{- $values.runVolume | default (dict "emptyDir" dict) | toYaml | nindent 6 }}
    - {name: samestep-shm, emptyDir: {medium: Memory}}
    {{- with $pod.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}

# The image must have samestep with the kubernetes extra. See deploy/Dockerfile.
image: ""
# How many nodes samestep may keep cordoned at once. With 0, a bad node gets only a condition and an event.
maxCordons: 1
# Thresholds and checks of your own, as TOML: --set-file health=health.toml
health: ""

# Fields of the pod's spec and of its container. volumes, volumeMounts and env are added to the chart's own.
# pod.runtimeClassName is nvidia if the cluster has that class, and "" means none. `helm template` can't look, so set it.
pod:
  hostNetwork: true  # to see the node's own ports
  dnsPolicy: ClusterFirstWithHostNet
  tolerations: [{operator: Exists}]
container:
  securityContext: {privileged: true}  # to read /dev/kmsg
  resources:
    requests: {cpu: 50m, memory: 128Mi}
podLabels: {}
podAnnotations: {}

# The image must have samestep with the kubernetes extra, and your script. See deploy/Dockerfile.
image: ""
# What follows `samestep run`, as strings: [--nproc-per-node, "8", train.py, --lr, "3e-4"]
args: []
# Pods that train, and pods that wait as spares.
nodes: 2
spares: 1

# Whether the job may make pods of its own: to replace a used spare, or when it needs one and has none.
borrow: true

# A volume source for the run directory that all pods share, such as {persistentVolumeClaim: {claimName: runs}}.
# Without one, the event log ends with the pods. So do the checkpoints, unless args has --checkpoint-dir.
runVolume: {}
# How long a pod that is told to stop has to move its ranks, or to save the step.
graceSeconds: 120
# Set it to let the job's own health verdicts flag bad nodes, and cordon up to that many. Its pods may then patch any node.
maxCordons: null

# Set it if you are the admin of a namespace, and not of the cluster. The chart then makes no ClusterRole or PodTemplate.
namespaceOnly: false
# Whether an eviction has to wait for a spare. By default it has to, unless namespaceOnly is set.
disruptionBudget: null
# The name of a Secret of your own, whose key `token` is the job's secret. By default the first pod makes one.
tokenSecret: ""

# Where the coordinator's pod serves /metrics and the status page, with no authentication. With 0, only on loopback.
metricsPort: 9470
# A PodMonitor for the Prometheus Operator, with the labels by which your Prometheus selects it.
podMonitor:
  enabled: false
  labels: {}

# The node label that names a node's rack or NVLink domain. By default samestep looks for the usual ones.
domainLabel: ""
# Adds an anti-affinity between the job's pods to pod.affinity.
onePodPerNode: true

# default, volcano, kueue or yunikorn; and the queue, for the last three.
scheduler: default
queue: ""

# Fields of the pod's spec and of its container. volumes, volumeMounts, env and ports are added to the chart's own.
pod: {}
container: {}
# For every pod, borrowed ones too.
podLabels: {}
podAnnotations: {}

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

# default, volcano, kueue or yunikorn; and the queue, for the last three.
scheduler: default
queue: ""

# Fields of the pod's spec and of its container. volumes, volumeMounts and env are added to the chart's own.
pod: {}
container: {}

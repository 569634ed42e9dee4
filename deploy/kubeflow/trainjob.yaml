# Eight nodes and a spare under Kubeflow Trainer 2, in the namespace `default`. First make the job's secret:
#   kubectl create secret generic llama --from-literal=token="$(openssl rand -hex 32)"
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {name: llama, namespace: default}
spec:
  runtimeRef: {name: samestep-llama, kind: TrainingRuntime}
  trainer:
    image: registry.example.com/team/train:1
    numNodes: 9  # pods; --nnodes says how many of them train
    command: [samestep, run, --nnodes=8, --nproc-per-node=8, --rdzv-backend=kubernetes, --rdzv-id=llama,
              --shutdown-timeout=115, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata: {name: samestep-llama, namespace: default}
spec:
  mlPolicy: {numNodes: 1}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              backoffLimit: 900  # one pod's end is not the job's
              completionMode: Indexed
              backoffLimitPerIndex: 900  # or else a stop of all pods would delay the new ones by ten minutes
              podFailurePolicy:
                rules:
                  - {action: FailJob, onExitCodes: {containerName: node, operator: In, values: [1, 2]}}
              template:
                spec:
                  restartPolicy: Never
                  serviceAccountName: llama
                  terminationGracePeriodSeconds: 120
                  containers:
                    - name: node
                      image: registry.example.com/team/train:1
                      env:
                        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                        - {name: SAMESTEP_TOKEN, valueFrom: {secretKeyRef: {name: llama, key: token}}}
                        - {name: SAMESTEP_RUN_DIR, value: /runs/llama}
                      volumeMounts: [{name: runs, mountPath: /runs}, {name: shm, mountPath: /dev/shm}]
                  volumes:
                    - {name: runs, persistentVolumeClaim: {claimName: runs}}
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: llama, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: llama, namespace: default}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [llama], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: llama, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: llama}
subjects: [{kind: ServiceAccount, name: llama, namespace: default}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: samestep-llama}
rules: [{apiGroups: [""], resources: [nodes], verbs: [watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: samestep-llama}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: samestep-llama}
subjects: [{kind: ServiceAccount, name: llama, namespace: default}]

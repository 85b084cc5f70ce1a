# What differs from ../kubernetes/job.yaml. docs/kubernetes.md says how to choose the sizes.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 300 # SAVE_SECONDS and 20 more
      containers:
        - name: train
          env:
            - name: SAVE_SECONDS
              value: "280"
            - name: RANKS
              value: gpu
          resources:
            requests:
              cpu: "64"
              memory: 768Gi
            limits:
              memory: 768Gi
              nvidia.com/gpu: 8
              # rdma/hca: 1 # for InfiniBand, under the name that your cluster's device plug-in gives it
          securityContext:
            capabilities:
              add: [SYS_NICE] # the runtime's seccomp profile allows the NUMA calls of NCCL only with it
      volumes:
        - name: shared-memory
          emptyDir:
            sizeLimit: 32Gi

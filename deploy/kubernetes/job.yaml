# It needs the Secret rankguard-token; docs/kubernetes.md has the commands.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2 # these two and --nnodes are one number
  parallelism: 2
  # By index, so that the delay before a new pod doubles once for each stop of the job, not once for each of its pods.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0 # the others cannot go on without it
  podFailurePolicy:
    rules:
      - action: Ignore # saved: the new pods resume
        onExitCodes:
          containerName: train
          operator: In
          values: [75]
      - action: Ignore # preempted or evicted, whatever the exit code
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        app: train
        rankguard/replace-when-lost: "true" # by lost-pods.yaml
    spec:
      subdomain: train # the Service, which makes train-0.train a name
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # SAVE_SECONDS and 20 more
      tolerations: # how long a pod stays on a node that has gone silent; 5 minutes by default
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
      shareProcessNamespace: true # as process 1, the launcher would miss a SIGTERM while it starts
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: rankguard-train
          command: [rankguard, run]
          args:
            - --nnodes=2
            - --nproc_per_node=$(RANKS)
            - --node_rank=$(JOB_COMPLETION_INDEX)
            - --master_addr=$(JOB_NAME)-0.train
            - --master_port=29500
            - --rdzv_id=$(JOB_NAME)
            - --checkpoint_dir=/data/$(JOB_NAME)/checkpoints
            - --log_dir=/data/$(JOB_NAME)/logs
            - --shutdown_timeout=$(SAVE_SECONDS)
            - --cluster_time_out=1800 # a new pod may be held back for minutes, and must then pull the image
            # - --encrypt_state # for a network that others can read; docs/security.md has its cost
            - examples/gpt.py
          env:
            - name: SAVE_SECONDS # raise terminationGracePeriodSeconds with it
              value: "100"
            - name: RANKS # in each pod
              value: "2"
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: RANKGUARD_TOKEN
              valueFrom:
                secretKeyRef:
                  name: rankguard-token
                  key: token
          # No grpc probe: the kubelet's has no TLS, and only pod 0 runs the controller, which its launcher restarts.
          resources:
            requests:
              cpu: "2"
              memory: 6Gi
            limits:
              memory: 6Gi # snapshots and /dev/shm count too
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: train-data
        - name: shared-memory # for data loaders and NCCL, which outgrow a container's own 64 MiB
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi

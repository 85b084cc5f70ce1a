# Checkpoints and logs. Deleting the claim may delete them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train-data
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: one whose file system has flock and symbolic links across nodes, such as NFS 4 or CephFS
  resources:
    requests:
      storage: 20Gi

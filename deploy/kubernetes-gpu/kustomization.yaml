# The job of ../kubernetes, on nodes with eight GPUs: kubectl apply -k deploy/kubernetes-gpu
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes
patches:
  - path: job.yaml

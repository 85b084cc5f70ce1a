apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the first pod must find its own name before it starts the controller
  selector:
    app: train
  ports:
    - name: controller
      port: 29500
---
# torch's store and collectives ask for no token, and take any free port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app: train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train

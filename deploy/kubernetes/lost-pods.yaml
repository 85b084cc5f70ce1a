# Gets the pod of a dead node a successor; see fail_lost_pods.py. One serves all jobs of a namespace.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rankguard-lost-pods
spec:
  selector:
    matchLabels:
      app: rankguard-lost-pods
  template:
    metadata:
      labels:
        app: rankguard-lost-pods
    spec:
      serviceAccountName: rankguard-lost-pods
      terminationGracePeriodSeconds: 1
      tolerations: # it may be on that node itself
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 0}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 0}
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lost-pods
          image: rankguard-train
          command: [python, /app/fail_lost_pods.py]
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rankguard-lost-pods
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rankguard-lost-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rankguard-lost-pods
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: rankguard-lost-pods
subjects:
  - kind: ServiceAccount
    name: rankguard-lost-pods

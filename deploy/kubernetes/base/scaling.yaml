apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtserve
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: trtserve
---
# The metric comes from prometheus-adapter, with the rule in docs/deployment.md. Without it there are two replicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: trtserve
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: trtserve
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: trtserve_queue_depth
        target:
          type: AverageValue
          # The depth includes images on the GPU, and a few batches of 32 are in flight before any has to wait.
          averageValue: "128"
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600

# Apart from the base, because a Job cannot be changed once it exists and would block the base's next apply.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml

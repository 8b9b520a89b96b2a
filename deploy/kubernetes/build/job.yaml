# Builds on a GPU of its own. If the engine passes its check it is activated, and the replicas follow.
apiVersion: batch/v1
kind: Job
metadata:
  name: trtserve-build
spec:
  # A model that fails its check would fail it again.
  backoffLimit: 0
  activeDeadlineSeconds: 7200
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: build
          image: trtserve
          args: [build, /inputs/model.onnx, --calibration, /inputs/photos]
          env:
            - {name: HOME, value: /tmp}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: inputs, mountPath: /inputs, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: trtserve-store}
        - name: inputs
          persistentVolumeClaim: {claimName: trtserve-inputs, readOnly: true}
        - name: tmp
          emptyDir: {}

# Every replica and the build Job share this. Its storage class must give ReadWriteMany and working file locks.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trtserve-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi

apiVersion: v1
kind: Service
metadata:
  name: trtserve
spec:
  selector:
    app.kubernetes.io/name: trtserve
  ports:
    - name: http
      port: 8000
      targetPort: http

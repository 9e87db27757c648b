apiVersion: v1
kind: Service
metadata:
  name: threebooks
spec:
  selector: {app.kubernetes.io/name: threebooks}
  ports:
    - {name: http, port: 4100, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: threebooks-pods
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: threebooks}
  ports:
    - {name: http, port: 4100, targetPort: http}
---
# Only the model routes. /metrics, /ledger and /ui stay inside the cluster.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: threebooks
  annotations:
    # A call may wait 540 s for room under a ceiling, and then 600 s for the vendor.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "1200"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "1200"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    # Buffered requests would put prompts on the ingress's disk.
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 32m
    # A request that is sent again is paid for again.
    nginx.ingress.kubernetes.io/proxy-next-upstream: "off"
spec:
  ingressClassName: nginx
  tls:
    - {hosts: [threebooks.example.com], secretName: threebooks-tls}
  rules:
    - host: threebooks.example.com
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: threebooks, port: {name: http}}
          - path: /t
            pathType: Prefix
            backend:
              service: {name: threebooks, port: {name: http}}

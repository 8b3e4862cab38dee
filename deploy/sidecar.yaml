# Throughline as a native sidecar (Kubernetes 1.29 or later): it starts before the application and
# stops after it. Replace the two images, the URLs and the map.
apiVersion: v1
kind: Secret
metadata:
  name: throughline
stringData:
  postgres-url: postgres://app:change-me@postgres/shop
  redis-url: redis://:change-me@redis:6379
  # The application logs in through the proxy as it would to Redis.
  application-redis-url: redis://:change-me@127.0.0.1:6380
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: throughline
data:
  throughline.toml: |
    listen = "127.0.0.1:6380"     # only this pod can send commands
    http_listen = "0.0.0.0:9380"  # the kubelet and Prometheus come from outside it
    threads = 2

    [log]
    format = "json"

    [redis]
    url_file = "/etc/throughline/redis-url"

    [postgres]
    url_file = "/etc/throughline/postgres-url"
    pool_size = 4

    [[map]]
    key = "user:<id>"
    table = "users"
    mode = "write-through"
    hash = ["name", "email", "visits"]
    on_del = "evict"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels:
      app: shop
  template:
    metadata:
      labels:
        app: shop
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9380"
    spec:
      # The application's own shutdown, and then the proxy's shutdown_timeout, must both fit.
      terminationGracePeriodSeconds: 45
      initContainers:
        - name: throughline
          image: throughline:0.1.0
          restartPolicy: Always
          ports:
            - name: metrics
              containerPort: 9380
          # Holds the application back until its first command can be answered.
          startupProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 10
            timeoutSeconds: 3
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            # No CPU limit: throttling would add its pauses to every cache read.
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - name: throughline
              mountPath: /etc/throughline
              readOnly: true
      containers:
        - name: shop
          image: shop:1.0.0
          env:
            - name: REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: throughline
                  key: application-redis-url
      volumes:
        - name: throughline
          projected:
            sources:
              - configMap: { name: throughline }
              - secret: { name: throughline }

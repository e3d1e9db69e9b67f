# One node of eight GPUs. See docs/deploy.md for the image, the weights and the key.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: glmpatch-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: glmpatch
spec:
  replicas: 1
  strategy: {type: Recreate} # A rolling update would need eight more GPUs.
  progressDeadlineSeconds: 6000
  selector:
    matchLabels: {app: glmpatch}
  template:
    metadata:
      labels: {app: glmpatch}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: server
          image: registry.example.com/glmpatch:0.1.0
          args: [serve, /models/GLM-5.2-NVFP4, --port, "8000"]
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: glmpatch, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "32", memory: 256Gi}
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # /health answers before the receipts have been judged. `glmpatch ready` waits for them.
          startupProbe:
            exec: {command: [glmpatch, ready, --port, "8000"]}
            periodSeconds: 15
            timeoutSeconds: 15
            failureThreshold: 380 # 95 minutes: the first tuning, and the launcher's own deadline
          readinessProbe:
            exec: {command: [glmpatch, ready, --port, "8000"]}
            periodSeconds: 15
            timeoutSeconds: 15
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 5
          volumeMounts:
            - {name: weights, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache} # the plan and the compile caches
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: weights
          persistentVolumeClaim: {claimName: glmpatch-weights, readOnly: true}
        - name: cache
          persistentVolumeClaim: {claimName: glmpatch-cache}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 32Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: glmpatch
spec:
  selector: {app: glmpatch}
  ports:
    - {name: http, port: 8000, targetPort: http}

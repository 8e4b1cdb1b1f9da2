# Push an image built from deploy/Dockerfile, name it below, then: kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lightshard
spec:
  replicas: 2
  progressDeadlineSeconds: 2000  # longer than the start-up probe waits
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: lightshard}
  template:
    metadata:
      labels: {app: lightshard}
    spec:
      enableServiceLinks: false  # every flag is also a variable, and other services' names could set one
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 110  # the pause below, and 90 seconds for open requests
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: server
          image: lightshard:cpu
          env:
            - {name: MODEL_ID, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: PORT, value: "8080"}
          envFrom:
            - secretRef: {name: lightshard, optional: true}  # HF_TOKEN and API_KEY
          ports:
            - {name: http, containerPort: 8080}
          # Threads and cache are fitted to the limits. With the cuda image, add nvidia.com/gpu.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          # Half an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 360
          # 503 while the launcher restarts its ranks: new requests go to other pods, and open ones resume.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 2
          # Not /health, or that restart would end the pod. The launcher exits by itself when it gives up.
          livenessProbe:
            httpGet: {path: /info, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}  # until the service has stopped sending requests here
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}  # a persistent volume saves each pod the download
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}  # for NCCL
---
apiVersion: v1
kind: Service
metadata:
  name: lightshard
spec:
  selector: {app: lightshard}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lightshard
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lightshard}

# One model split over two pods. Install the LeaderWorkerSet controller and name your image below, then:
#   kubectl apply -f deploy/kubernetes-nodes.yaml
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: lightshard-nodes
spec:
  replicas: 1  # copies of the whole model
  leaderWorkerTemplate:
    size: 2  # pods in each copy
    restartPolicy: None  # the launchers restart their shards together, and open requests then resume
    leaderTemplate:
      metadata:
        labels: {app: lightshard-nodes, role: head}
      spec:
        enableServiceLinks: false  # every flag is also a variable, and other services' names could set one
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 110
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
        containers:
          - name: server
            image: &image lightshard:cpu
            env:
              - &model {name: MODEL_ID, value: HuggingFaceTB/SmolLM2-360M-Instruct}
              - &nodes {name: NNODES, value: $(LWS_GROUP_SIZE)}  # each runs a shard for each GPU, or one on the CPU
              - {name: NODE_RANK, value: "0"}
              - {name: PORT, value: "8080"}
              # Not its name, which DNS may not know yet.
              - {name: MASTER_ADDR, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            envFrom: &secrets
              - secretRef: {name: lightshard, optional: true}  # HF_TOKEN and API_KEY
            ports:
              - {name: http, containerPort: 8080}
            resources: &resources
              limits: {cpu: "2", memory: 4Gi}  # with the cuda image, add nvidia.com/gpu
            # As in kubernetes.yaml.
            startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 10, failureThreshold: 360}
            readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 2}
            livenessProbe: {httpGet: {path: /info, port: http}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 12}
            lifecycle: &pause
              preStop:
                exec: {command: [sleep, "10"]}  # until the service has stopped sending requests here
            securityContext: &confined
              readOnlyRootFilesystem: true
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            volumeMounts: &mounts
              - {name: models, mountPath: /data}
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: models, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}  # for NCCL
    workerTemplate:
      metadata:
        labels: {app: lightshard-nodes, role: worker}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 110
        securityContext: *user
        containers:
          - name: server
            image: *image
            env:
              - *model
              - *nodes
              - {name: NODE_RANK, value: $(LWS_WORKER_INDEX)}
              - {name: MASTER_ADDR, value: $(LWS_LEADER_ADDRESS)}
            envFrom: *secrets
            resources: *resources
            lifecycle: *pause
            securityContext: *confined
            volumeMounts: *mounts
        volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: lightshard-nodes-http  # the controller takes the set's own name for the pods' DNS
spec:
  selector: {app: lightshard-nodes, role: head}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# The shards' ports have no authentication, so only the HTTP port is open to other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightshard-nodes
spec:
  podSelector:
    matchLabels: {app: lightshard-nodes}
  ingress:
    - from: [{podSelector: {matchLabels: {app: lightshard-nodes}}}]
    - ports: [{port: http}]

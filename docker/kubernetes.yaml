# Set `image` to your build of docker/Dockerfile, then:
#   kubectl create secret generic octavo --from-literal=api-key=KEY --from-literal=hf-token=TOKEN
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a spare GPU is not needed
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      app.kubernetes.io/name: octavo
  template:
    metadata:
      labels:
        app.kubernetes.io/name: octavo
    spec:
      enableServiceLinks: false # or the Service below would set OCTAVO_PORT=tcp://...
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60 # preStop, the drain, and a margin
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: octavo
          image: octavo
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --tensor-parallel-size=1 # the same as nvidia.com/gpu below
            - --drain-timeout=45
            - --public-metrics # the endpoint picker sends no key
          env:
            - name: OCTAVO_API_KEY
              valueFrom:
                secretKeyRef: {name: octavo, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: octavo, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 1} # the host tier takes its share of this memory
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe: # 30 minutes, because the first start downloads the weights
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop: # SIGTERM closes the port, so first let the pod leave the endpoints
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: models, mountPath: /cache/models}
            - {name: kernels, mountPath: /cache/kernels}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}} # a PersistentVolumeClaim saves each new pod the download
        - {name: kernels, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}} # for NCCL; the default is 64 MB
---
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector:
    app.kubernetes.io/name: octavo
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# For the endpoint picker of the Gateway API inference extension, which otherwise looks for vLLM's metrics.
apiVersion: v1
kind: ConfigMap
metadata:
  name: octavo-endpoint-picker
data:
  plugins.yaml: |
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: queue-scorer
      - type: kv-cache-utilization-scorer
      - type: prefix-cache-scorer
      - type: metrics-data-source
      - type: core-metrics-extractor
        parameters:
          defaultEngine: octavo
          engineConfigs:
            - name: octavo
              queuedRequestsSpec: octavo:num_requests_waiting
              runningRequestsSpec: octavo:num_requests_running
              kvUsageSpec: octavo:kv_cache_usage_perc
              cacheInfoSpec: octavo:cache_config_info
              loraSpec: ""
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
          - {pluginRef: prefix-cache-scorer, weight: 3}

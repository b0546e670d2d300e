# llamasup behind a Service. It needs the Dockerfile's image, a volume of models, and a key:
#   kubectl create secret generic llamasup --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llamasup
spec:
  replicas: 2
  selector:
    matchLabels: { app: llamasup }
  template:
    metadata:
      labels: { app: llamasup }
    spec:
      # The preStop sleep, drain-timeout, and time to stop the workers.
      terminationGracePeriodSeconds: 160
      securityContext: { runAsNonRoot: true }
      containers:
        - name: llamasup
          image: llamasup:cpu  # from `make image`, or wherever you pushed it
          imagePullPolicy: IfNotPresent
          args:
            - run
            - /models/model.gguf
            - --host=0.0.0.0  # This needs the key below, or --no-key.
            - --drain-timeout=120
            - --ctx-size=16k
            - --threads=8  # as many as the pod requests; llama-server would count the node's cores
          env:
            - name: LLAMA_API_KEY
              valueFrom:
                secretKeyRef: { name: llamasup, key: api-key }
          ports:
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: 8, memory: 16Gi }
            limits: { memory: 16Gi }
          # /health needs no key, and is 200 only while the model can serve.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
          # Not /health: a crashed or hung worker is llamasup's to replace. If it cannot, it exits.
          livenessProbe:
            tcpSocket: { port: http }
          lifecycle:
            # From the stop signal on, new requests get 503, so the Service must let go first.
            preStop:
              exec: { command: [sleep, "10"] }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: conversations, mountPath: /dev/shm }
      volumes:
        - name: conversations
          emptyDir: { medium: Memory }  # The default /dev/shm has only 64 MiB.
        - name: models
          persistentVolumeClaim: { claimName: models }  # ReadOnlyMany, for several pods
---
apiVersion: v1
kind: Service
metadata:
  name: llamasup
spec:
  selector: { app: llamasup }
  ports:
    - { port: 8080, targetPort: http }

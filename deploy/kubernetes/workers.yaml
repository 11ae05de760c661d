apiVersion: apps/v1
kind: Deployment
metadata: { name: hybridrec }
spec:
  replicas: 2
  selector:
    matchLabels: { app: hybridrec }
  template:
    metadata:
      labels: { app: hybridrec }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: hybridrec
          args: [worker]
          envFrom:
            - configMapRef: { name: hybridrec }
            - secretRef: { name: hybridrec }
          ports:
            - { name: http, containerPort: 6066 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { cpu: "2", memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata: { name: hybridrec }
spec:
  selector: { app: hybridrec }
  ports:
    - { name: http, port: 6066, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: hybridrec }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: hybridrec }

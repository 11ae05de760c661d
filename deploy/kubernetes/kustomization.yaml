# Set the image and the addresses, create the secret, then apply:
#   kubectl create secret generic hybridrec --from-literal=HYBRIDREC_API_KEY=... \
#     --from-literal=HYBRIDREC_REDIS=redis://:password@redis:6379/0
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [workers.yaml]
images:
  - { name: hybridrec, newName: hybridrec, newTag: 0.1.0 }
configMapGenerator:
  - name: hybridrec
    literals:
      - HYBRIDREC_KAFKA=kafka:9092
      - HYBRIDREC_HTTP_HOST=0.0.0.0
      - HYBRIDREC_LOG_JSON=true
      - HYBRIDREC_THREADS=1

# Convert a model on Kubernetes: an Indexed Job of eight parts, then the merge, which starts suspended.
#
#   kubectl apply -f kubernetes.yaml
#   kubectl wait --for=condition=complete --timeout=24h job/convert-parts
#   kubectl patch job convert-merge --patch '{"spec": {"suspend": false}}'
#
# It needs an image with this project installed (`pip install .` on python:3.12-slim is enough), and a ReadWriteMany
# claim called `models`. A part that is evicted starts again, and carries on.
apiVersion: v1
kind: ConfigMap
metadata:
  name: convert
data:
  SRC: HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674
  DST: /models/copy
  SCHEME: int8
---
apiVersion: batch/v1
kind: Job
metadata:
  name: convert-parts
spec:
  completionMode: Indexed
  completions: 8 # the N of --part, below
  parallelism: 8
  backoffLimitPerIndex: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: part
          image: YOUR-REGISTRY/clef-fp8
          command: [convert-weights, "--src=$(SRC)", "--dst=$(DST)", "--scheme=$(SCHEME)", --no-cache, --threads=4]
          args: ["--part=$(JOB_COMPLETION_INDEX)/8"]
          envFrom:
            - configMapRef: { name: convert }
            - secretRef: { name: hugging-face, optional: true } # HF_TOKEN, for a gated model
          resources:
            requests: { cpu: "4", memory: 1Gi }
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: convert-merge
spec:
  suspend: true
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: merge
          image: YOUR-REGISTRY/clef-fp8
          command: [convert-weights, "--src=$(SRC)", "--dst=$(DST)", "--scheme=$(SCHEME)", --merge]
          envFrom:
            - configMapRef: { name: convert }
            - secretRef: { name: hugging-face, optional: true }
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: models }

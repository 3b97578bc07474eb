# NOT RUN: it has never been applied to a cluster. docs/scaling.md explains it.
# A front end and four workers with a GPU each, for Dynamo's operator. Build the image from the Dockerfile.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: despina
spec:
  components:
    - name: frontend
      type: frontend
      replicas: 1
      runtimeVersionOverride: 1.6.1 # or the operator would take the image's tag for Dynamo's version
      podTemplate:
        spec:
          containers:
            - name: main
              image: despina:0.1.0
              command: [python3, -m, dynamo.frontend]
              args:
                - --router-mode=kv
                - --router-prefill-load-scale=10
                - --migration-limit=2
    - name: worker
      type: worker
      replicas: 4
      runtimeVersionOverride: 1.6.1
      podTemplate:
        spec:
          terminationGracePeriodSeconds: 330 # --shutdown-timeout, and time to exit
          enableServiceLinks: false # or the Services would set variables that start with DESPINA_
          containers:
            - name: main
              image: despina:0.1.0
              command: [despina, dynamo]
              args:
                - Qwen/Qwen3-8B
                - --shutdown-timeout=300
              env:
                - name: XDG_CACHE_HOME # the weights, and Despina's own cache
                  value: /cache
              resources:
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - name: cache
                  mountPath: /cache
          volumes:
            - name: cache
              emptyDir: {}

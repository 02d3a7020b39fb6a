# This frontend without a GPU, with KV routing over SGLang workers that both prefill and decode.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: graphtok-sglang
spec:
  components:
    - name: Frontend
      type: frontend
      replicas: 2  # pods; each runs a replica for each of its cores, all behind one port
      runtimeVersionOverride: 1.6.1  # the tag of the image is not a Dynamo version
      podTemplate:
        metadata:
          labels: {app.kubernetes.io/part-of: dynamo-graphtok}  # for examples/monitoring
        spec:
          terminationGracePeriodSeconds: 90  # the preStop pause, 60 s of draining, and time to exit
          containers:
            - name: main
              image: registry.example.com/dynamo-graphtok:0.1.0  # built from examples/Dockerfile
              command: [python3, -m, dynamo_graphtok.frontend]  # in place of dynamo.frontend
              args: [--router-mode, kv, --enable-anthropic-api, --graphtok-device, cpu]
              env:
                - {name: DYN_TOKEN_IDS_AS_BYTES, value: "1"}  # packed ids, for workers from 1.6.0 on
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                # The limits set the number of replicas and the size of their caches: see docs/operations.md.
                # For each replica, the pod keeps the ids of about 2,000 conversations of 121k tokens.
                limits: {cpu: "4", memory: 18Gi}
              startupProbe:
                httpGet: {path: /live, port: 8000}
                periodSeconds: 2
                failureThreshold: 90
              livenessProbe:
                httpGet: {path: /live, port: 8000}
                timeoutSeconds: 5
                failureThreshold: 6
              readinessProbe:
                httpGet: {path: /health, port: 8000}
                periodSeconds: 5
                timeoutSeconds: 3
              lifecycle:
                preStop:  # until the Service has stopped sending requests, which a draining pod refuses
                  exec: {command: [sleep, "10"]}
    - name: worker
      type: worker
      replicas: 4
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.6.1
              command: [python3, -m, dynamo.sglang]
              args:
                - --model-path=Qwen/Qwen3-0.6B
                - --page-size=16
                - --stream-interval=10  # the frontend cannot ask SGLang for larger chunks itself
                - --dyn-tool-call-parser=hermes
                - --dyn-reasoning-parser=qwen3
                - '--kv-events-config={"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:20080"}'
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                limits: {nvidia.com/gpu: "1"}

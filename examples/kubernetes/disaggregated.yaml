# This frontend, with KV routing over separate vLLM prefill and decode workers.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: graphtok-disaggregated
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
              args: [--router-mode, kv, --enable-anthropic-api, --graphtok-device, cuda]
              env:
                - {name: DYN_TOKEN_IDS_AS_BYTES, value: "1"}  # packed ids, for workers from 1.6.0 on
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                # The limits set the number of replicas and the size of their caches: see docs/operations.md.
                # The pod takes about 1 GiB of a GPU, so one MIG slice or time-sliced share is enough.
                limits: {cpu: "4", memory: 8Gi, nvidia.com/mig-1g.10gb: "1"}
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
    - name: prefill
      type: prefill
      replicas: 2
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1
              command: [python3, -m, dynamo.vllm]
              args:
                - --model=Qwen/Qwen3-0.6B
                - --dyn-tool-call-parser=hermes
                - --dyn-reasoning-parser=qwen3
                - --disaggregation-mode=prefill
                - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
                - '--kv-events-config={"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:20080","enable_kv_cache_events":true}'
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                limits: {nvidia.com/gpu: "1"}
    - name: decode
      type: decode
      replicas: 2
      podTemplate:
        spec:
          containers:
            - name: main
              image: nvcr.io/nvidia/ai-dynamo/vllm-runtime:1.6.1
              command: [python3, -m, dynamo.vllm]
              args:
                - --model=Qwen/Qwen3-0.6B
                - --dyn-tool-call-parser=hermes
                - --dyn-reasoning-parser=qwen3
                - --disaggregation-mode=decode
                - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                limits: {nvidia.com/gpu: "1"}

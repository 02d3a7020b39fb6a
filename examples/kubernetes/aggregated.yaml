# This frontend, with KV routing over vLLM workers that both prefill and decode.
apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: graphtok-aggregated
spec:
  components:
    - name: Frontend
      type: frontend
      replicas: 2  # pods, each with one GPU and one process
      runtimeVersionOverride: 1.6.1  # the tag of the image is not a Dynamo version
      podTemplate:
        spec:
          containers:
            - name: main
              image: registry.example.com/dynamo-graphtok:0.1.0  # built from examples/Dockerfile
              command: [python3, -m, dynamo_graphtok.frontend]  # in place of dynamo.frontend
              args: [--router-mode, kv, --router-replica-sync, --graphtok-device, cuda]
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {nvidia.com/gpu: "1"}
    - name: worker
      type: worker
      replicas: 4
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
                - --stream-interval=10
                - '--kv-events-config={"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:20080","enable_kv_cache_events":true}'
              envFrom:
                - secretRef: {name: hf-token-secret}
              resources:
                limits: {nvidia.com/gpu: "1"}

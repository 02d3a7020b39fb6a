"""Make Dynamo's entry point, in a child of the supervisor, use the pod's discovery hub and KV index.

Run as a module, this is the stock frontend.
"""

import json
import os
from typing import Any

from dynamo.frontend import main as dynamo_main

ROUTER_SETTINGS = "_GRAPHTOK_ROUTER_SETTINGS"
_PROXIES = ("https_proxy", "http_proxy")


def join_pod() -> None:
    parse_args, make_runtime = dynamo_main.parse_args, dynamo_main.DistributedRuntime

    def with_pod_settings() -> Any:
        config, *rest = parse_args()
        config.discovery_backend = "kubernetes"  # the hub's protocol
        # These are the settings of --router-policy-config, which would override any flag.
        config._router_settings.update(json.loads(os.environ[ROUTER_SETTINGS]))
        return config, *rest

    def without_proxy(*arguments: Any, **keywords: Any) -> Any:
        """Dynamo's Kubernetes client would reach even the hub through a proxy. Downloads still need it."""
        hidden = {name: os.environ.pop(name) for name in [*os.environ] if name.lower() in _PROXIES}
        try:
            return make_runtime(*arguments, **keywords)
        finally:
            os.environ.update(hidden)

    vars(dynamo_main).update(parse_args=with_pod_settings, DistributedRuntime=without_proxy)


if __name__ == "__main__":
    join_pod()
    dynamo_main.main()

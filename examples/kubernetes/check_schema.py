"""Check DynamoGraphDeployment files against Dynamo's schema, with no cluster.

The schema is deploy/operator/config/crd/bases/nvidia.com_dynamographdeployments.yaml in Dynamo's
repository. Its CEL rules and the operator's webhook are not run.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """Kubernetes refuses a field that the schema lacks, where JSON Schema would allow it."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    children = [
        *schema.get("properties", {}).values(),
        schema.get("items"),
        schema.get("additionalProperties"),
    ]
    for child in children:
        if isinstance(child, dict):
            forbid_unknown_fields(child)


def faults(definition: dict[str, Any], deployment: dict[str, Any]) -> list[str]:
    spec = definition["spec"]
    for version in spec["versions"]:
        wanted = (f"{spec['group']}/{version['name']}", spec["names"]["kind"])
        if (deployment.get("apiVersion"), deployment.get("kind")) == wanted:
            schema = version["schema"]["openAPIV3Schema"]
            forbid_unknown_fields(schema)
            errors = jsonschema.Draft4Validator(schema).iter_errors(deployment)
            return [f"{error.json_path}: {error.message}" for error in errors]
    return [f"the schema has no {deployment.get('kind')} in {deployment.get('apiVersion')}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schema", type=Path)
    parser.add_argument("deployments", type=Path, nargs="+")
    arguments = parser.parse_args()
    definition = yaml.safe_load(arguments.schema.read_bytes())
    found = {path: faults(definition, yaml.safe_load(path.read_bytes())) for path in arguments.deployments}
    for path, messages in found.items():
        for message in messages or ["valid"]:
            print(f"{path}: {message}")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()

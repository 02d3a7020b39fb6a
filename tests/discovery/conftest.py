import shutil

# `make test-discovery` installs the servers, and runs these tests.
collect_ignore_glob = [] if shutil.which("kube-apiserver") and shutil.which("etcd") else ["test_*.py"]

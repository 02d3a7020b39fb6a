"""A worker's failure, raised again so that the client gets the status that stock Dynamo would give."""


def worker_failure(error: Exception) -> Exception:
    return RuntimeError(str(error))

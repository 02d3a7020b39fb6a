"""Passing a request to the stock Dynamo frontend that runs beside this one."""

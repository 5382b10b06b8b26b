"""`kidglove serve`: sandboxes over HTTP, in the protocol of E2B's SDK.

    web  ->  Service, with its tenants and database  ->  Runner  <-  LocalRunner, or the fleet's

A Runner is the only way to a sandbox. What is done inside one is a call of `sandbox.rpc`.
"""

"""`kidglove serve`: sandboxes over HTTP, in the protocol of E2B's SDK.

    web  ->  Service, with its tenants and database  ->  Runner  <-  local

`runner.py` is the only way to a sandbox, and only `local` implements it.
"""

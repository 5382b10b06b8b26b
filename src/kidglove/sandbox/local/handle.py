"""The handle of a sandbox that this process runs."""

from kidglove.sandbox.local.runtime import Runtime


class LocalHandle:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

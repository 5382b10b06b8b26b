"""The exported classes, and the handle through which they and every front end reach a sandbox.

    Sandbox, AsyncSandbox  ->  Handle  <-  local.LocalHandle
                                       <-  rpc.RemoteHandle  ==calls==>  rpc.Dispatcher  ->  local.LocalHandle

The calls travel over a Unix socket (`named`), over HTTP (`served`), or over Ray (the service's fleet).
"""

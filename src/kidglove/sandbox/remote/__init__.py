"""Sandboxes on another machine.

    RemoteSandbox, RemoteJob, RemoteSnapshot  ->  Transport  <-  HttpTransport

`service/own` is the other end. What crosses is the caller's own arguments, never the guest's protocol, so the server
judges each command as it would a local one. Neither end trusts the other.
"""

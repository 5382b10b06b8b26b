"""Driving a sandbox that another process runs.

A call is an operation's name, a JSON object and some bytes. So is its reply, without the name. What crosses is the
caller's own arguments, never init's protocol, so the far end judges each command as it would a local one. Nothing is
ever unpickled or unmarshalled, and each end checks the type of every field that it reads.

What stays open from one call to the next, such as a command or a file, is named by a number, its `ref`.

`dispatcher.CALLS` is the table of calls, `Dispatcher` answers them and `RemoteHandle` makes them. A `Transport` carries
them. Each kind of server adds only calls on a sandbox's life, such as making one and taking a snapshot.
"""

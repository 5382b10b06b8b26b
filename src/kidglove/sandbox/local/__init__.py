"""A sandbox that this process runs itself.

From the top, each of these uses only those beneath it:

    handle
    shell
    invocation, self_test, streams, tunnel
    job, approvals, reviewing
    runtime                     puts the parts together, and takes them apart
    accounts, transfer
    context                     one init, and the requests to it
    guarded_view, state         what it sees of the host, and what it writes
    origin, audit_log, denials, symptoms, exchange
"""

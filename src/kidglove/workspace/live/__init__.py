"""The judge: what the client says to each file call in a live folder that the supervisor asks about.

judge                              takes a call, and hands it to one of the next four
reads, writes, moves, git_calls    the verdicts
folders                            what those share
roles, references                  what a path is to the policy, and the supervisor's tables
masks                              whether a file is a secret of the host's, right now
withholding, history               writes to protected paths, and which may go through
    recorder                           keeps the old state of what is changed, for undo
"""

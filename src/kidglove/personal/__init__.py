"""What of a person's own set-up comes into a sandbox: their agent's settings and login, and their tools'."""

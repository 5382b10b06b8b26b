"""The `container` back end: an OCI runtime, Docker or Podman."""

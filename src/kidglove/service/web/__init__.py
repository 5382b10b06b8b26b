"""HTTP, as E2B's SDK speaks it: the control plane, the API of its in-sandbox agent `envd`, and ports by host name."""

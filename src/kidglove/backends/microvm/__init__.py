"""A sandbox with a kernel of its own, under QEMU or Firecracker."""

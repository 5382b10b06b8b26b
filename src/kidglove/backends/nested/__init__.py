"""What the back ends share whose guest runs inside a runtime: a container, gVisor or a virtual machine."""

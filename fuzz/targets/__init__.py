"""Each target is a function that takes bytes and asserts a property, with inputs to start from. None needs atheris."""

from targets import archives, guest, network, shell

TARGETS = {
    "shell": (shell.check, shell.SEEDS),
    "socks": (network.check_socks, network.SOCKS_SEEDS),
    "tls": (network.check_tls, network.TLS_SEEDS),
    "dns": (network.check_dns, network.DNS_SEEDS),
    "hosts": (network.check_host, network.HOST_SEEDS),
    "frames": (guest.check_frames, guest.FRAME_SEEDS),
    "entries": (guest.check_entries, guest.ENTRY_SEEDS),
    "mux": (guest.check_mux, guest.MUX_SEEDS),
    "tar": (archives.check_tar, archives.TAR_SEEDS),
    "image": (archives.check_image, archives.IMAGE_SEEDS),
    "snapshot": (archives.check_snapshot, archives.SNAPSHOT_SEEDS),
}

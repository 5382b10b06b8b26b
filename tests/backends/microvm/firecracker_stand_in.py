#!/usr/bin/python3 -I
"""Takes Firecracker's place: it serves the API, and then has QEMU boot what it was told to.

QEMU's serial ports stand for the vsock connections, and dial the sockets that Firecracker would. The rules for each
request are model-written, from Firecracker's API description (src/firecracker/swagger/firecracker.yaml).
"""

import json
import os
import socketserver
import sys
from http.server import BaseHTTPRequestHandler

# path: (required, optional), each with its test
RULES = {
    "/machine-config": (
        {"vcpu_count": lambda n: n == 1 or n in range(2, 33, 2), "mem_size_mib": lambda n: type(n) is int},
        {},
    ),
    "/boot-source": (
        {"kernel_image_path": os.path.isfile},
        {"initrd_path": os.path.isfile, "boot_args": lambda text: text.isascii() and len(text) < 2048},
    ),
    "/vsock": ({"guest_cid": lambda n: n >= 3, "uds_path": lambda path: not os.path.exists(path)}, {}),
    "/actions": ({"action_type": "InstanceStart".__eq__}, {}),
}
EMULATION = ""  # The test fills these in.
QEMU = ""
told = {}


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        required, optional = RULES[self.path]
        tests = required | optional
        wrong = [key for key in {*required, *body} if not (key in body and key in tests and tests[key](body[key]))]
        fault = json.dumps({"fault_message": f"bad {wrong}"}).encode() if wrong else b""
        self.send_response(400 if wrong else 204)
        if wrong:
            self.send_header("Content-Length", str(len(fault)))
        self.end_headers()
        self.wfile.write(fault) if wrong else told.update(body)

    def log_message(self, *_):
        pass


with socketserver.UnixStreamServer(sys.argv[sys.argv.index("--api-sock") + 1], Api) as server:
    while "action_type" not in told:
        server.handle_request()
words = f"""{QEMU} -nodefaults -no-user-config -no-reboot -display none -serial stdio -M microvm,rtc=on
    -accel tcg -cpu max,la57=off -m {told["mem_size_mib"]} -kernel {told["kernel_image_path"]}
    -initrd {told["initrd_path"]} -global virtio-mmio.force-legacy=false
    -device virtio-serial-device,max_ports=3""".split()
for port in (1, 2):
    words += ["-chardev", f"socket,id=c{port},path={told['uds_path']}_{port}"]
    words += ["-device", f"virtserialport,chardev=c{port},nr={port}"]
os.execv(QEMU, [*words, "-append", told["boot_args"].replace("kidglove_channel=vsock", EMULATION)])

// Every operation that a plan can hold, with its signature (see record.c). docs/core.md says what each does.
// clang-format off

// plan.c
X(version, "n")
X(step, "s")
X(try, "n*n")
X(take, "s")
X(give, "d")
X(close, "d")
X(keep, "*s")
X(open_file, "sosn")
X(write, "osb")
X(lower_limit, "nn")
// init.c and spawn.c
X(serve, "d")
X(become, "nn*n")
#if LINUX
X(oom_score, "d")
X(spawner, "dn")
X(old_gvisor, "s")
// processes.c and limits.c
X(marks, "n")
X(counter, "nds")
X(scratch, "s")
X(watchdog, "nn")
// monitor.c
X(client, "n")
X(cgroup, "sss")
X(fork, "n*d")
// confine.c
X(unshare, "n")
X(enter, "d")
X(user_namespace, "sbb")
X(host_name, "s")
X(prctl, "nn")
X(umask, "n")
X(raise_files, "n")
X(processors, "n*n")
X(create_as, "n")
X(capabilities, "nn")
X(landlock, "snnnn*sn")
X(landlock_enforce, "d")
X(seccomp, "b")
// mounts.c
X(open, "sos")
X(clone, "sos")
X(filesystem, "ssn*ss")
X(overlay, "ddd*d")
X(attributes, "dnnno")
X(attach, "dos")
X(attach_new, "dds")
X(attach_late, "dds")
X(make, "dsnb")
X(link, "dss")
X(mask, "dsdss")
X(lock, "dsn")
X(pin, "ds")
X(protect_proc, "s")
X(private_mounts, "")
X(unmount_root, "")
X(switch_root, "d")
X(expect, "snnn")
// network.c
X(netlink, "b")
X(listen, "snsn")
X(proxy, "d*snsn")
// renames.c and rebuild.c
X(renames, "b*sn")
X(rebuild, "dsdsn")
// supervisor.c
X(dial, "ss")
X(supervise, "sbbnnn")
// view.c and loopback.c
X(view, "nn*sns")
X(loopback, "dn")
// shim.c and nested.c
X(runtime, "n*s")
X(shim, "dbnnoo")
X(resolver, "")
X(cannot_save_deleted, "")
// vm.c
X(module, "d")
X(vm_port, "sn")
X(fuse, "sssb")
X(move_root, "d")
X(carry, "dddd")
X(nested, "d")
#endif

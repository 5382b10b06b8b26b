"""The files before and after the change that `write.py` makes in each store, and a way to list them anywhere."""

# For busybox too. The commands in `$(...)` leave a file's last line break out.
LIST = r"""
find . ! -name . | while read -r path; do
    if [ -L "$path" ]; then what="-> $(readlink "$path")"
    elif [ -d "$path" ]; then what="folder $(stat -c %a "$path")"
    elif [ -p "$path" ]; then what="fifo $(stat -c %a "$path")"
    else what="$(stat -c %a "$path") $(cat "$path")"; fi
    echo "${path#./}: $what"
done
"""
BEFORE = {
    "deleted": "640 doomed",
    "edited": "644 old",
    "folder": "folder 755",
    "folder/inner": "644 inner",
    "kept": "644 same",
    "link": "-> kept",
    "retyped": "644 file",
    "script": "644 exit 0",
}
AFTER = {
    "edited": "644 new",
    "empty": "folder 700",
    "folder": "folder 750",
    "folder/other": "644 other",
    "kept": "644 same",
    "link": "-> edited",
    "new é": "644 né",
    "retyped": "folder 755",
    "script": "755 exit 0",
}


def parsed(listing):
    return dict(line.split(": ", 1) for line in listing.splitlines())


def files_in(account, folder):
    return parsed(account.run("sh", "-c", LIST, cwd=folder).stdout)

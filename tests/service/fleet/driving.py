"""For the functions that `Lab.call` runs inside the cluster."""

from contextlib import contextmanager

from service.fleet.lab import ADDRESSES, CLUSTER
from support import eventually

kept = {}  # from one call to the next


def joined():
    import ray

    from kidglove.service.fleet import cluster

    cluster.connect(CLUSTER)
    return ray


def node_named(name):
    def found():
        nodes = [node for node in joined().nodes() if node["Alive"] and node["NodeManagerAddress"] == ADDRESSES[name]]
        return len(nodes) == 1 and nodes[0]["NodeID"]  # For a while Ray takes a killed one to be alive.

    return eventually(found, 60)


def node_of(box):
    return box._handle.link.node


def reserve(name):
    """Take a node's processor, as someone else's work would."""
    group = joined().util.placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": node_named(name)}])
    assert group.wait(60)
    kept[f"reservation on {name}"] = group


def release(name):
    if group := kept.pop(f"reservation on {name}", None):
        joined().util.remove_placement_group(group)


@contextmanager
def without(name):
    reserve(name)
    try:
        yield
    finally:
        release(name)


def one_on_each(pool):
    """Sandboxes on the head and on the worker."""
    boxes = []
    while len({node_of(box) for box in boxes}) < 2:
        boxes.append(pool.claim(60))
    chosen = [next(box for box in boxes if node_of(box) == node_named(name)) for name in ADDRESSES]
    for box in boxes:
        if box not in chosen:
            box.close()
    return chosen


def reservations():
    """The state of each that Ray has now."""
    states = [group["state"] for group in joined().util.placement_group_table().values()]
    return sorted(state for state in states if state != "REMOVED")

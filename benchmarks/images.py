"""What an image adds to a sandbox's start."""

from harness import medians, ms, report

from kidglove import Policy, Sandbox


def _first_result(policy):
    def work():
        box = Sandbox(policy=policy)
        assert box.run(["true"]).exit_code == 0
        return box.close

    return work


def image_start(_scratch):
    took = medians(50, image=_first_result(Policy(image="host")), plain=_first_result(Policy()))
    beside = f"no image: {ms(took['plain'])}"
    report("first result in the `host` image", ms(took["image"]), beside, took["image"] / took["plain"])


MEASURES = (image_start,)

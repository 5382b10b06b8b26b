"""What the tests of pools share."""


def output(pool, command):
    with pool.claim(20) as box:
        result = box.run(command)
    assert result.exit_code == 0, result.stderr
    return result.stdout
